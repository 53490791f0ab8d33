apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [dask.yaml, job.yaml]
images:
  # The client, the scheduler and the workers must all run this one image.
  - name: embedckpt
    newName: registry.example.com/embedckpt
    newTag: set-me
