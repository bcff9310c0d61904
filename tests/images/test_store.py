"""The store of images: what it takes in, lists, gives out and removes."""

import json


def test_a_layout_is_loaded_and_listed(contained, busybox):
    digest = contained.call("image", "pull", busybox).out.strip()
    listed = json.loads(contained.call("image", "list", "--json").out)
    assert [it["digest"] for it in listed if it["name"] == busybox] == [digest]
