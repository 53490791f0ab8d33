import pytest

from embedckpt.common.errors import RequestError
from embedckpt.storage.location import Location


@pytest.mark.parametrize("given", ["", "a\0b", "ftp://host/key"])
def test_what_is_no_local_path_is_refused(given):
    with pytest.raises(RequestError):
        Location.parse(given)


@pytest.mark.parametrize(
    ("given", "parent", "name"), [("a/b/", "a", "b"), ("a", ".", "a"), ("/a", "/", "a"), ("/a/b/..", "/", "a")]
)
def test_parent_and_name(given, parent, name):
    location = Location.parse(given)
    assert (str(location.parent), location.name) == (parent, name)


@pytest.mark.parametrize("name", ["..", "a/../../b", "/a", "a\0"])
def test_a_name_cannot_lead_out_of_its_folder(name):
    with pytest.raises(RequestError, match="leads out"):
        Location("folder") / name


def test_containment_sees_through_links_and_not_through_prefixes(tmp_path):
    root = Location.parse(tmp_path)
    (root / "run").make_folder()
    (tmp_path / "link").symlink_to("run")
    assert (root / "run").contains(root / "link/new") and (root / "link").contains(root / "run")
    assert not (root / "run").contains(root / "run2") and not (root / "run").contains(root)


def test_listing_and_removing_do_not_follow_links_to_folders(tmp_path):
    root = Location.parse(tmp_path)
    for name in ("kept/file", "tree/b/c", "tree/a"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "tree/link").symlink_to("../kept")
    (tmp_path / "link").symlink_to("kept")
    assert list((root / "tree").walk()) == ["a", "b/c"]
    assert (root / "absent").names() == [] and not (root / "tree/a/below").exists()
    for name in ("tree", "link", "absent"):
        (root / name).remove()
    assert root.names() == ["kept"] and (root / "kept/file").is_file()
