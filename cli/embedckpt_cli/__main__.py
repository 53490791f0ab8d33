from embedckpt_cli.main import main

main()
