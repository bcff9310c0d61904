"""`hutch doctor` tries an image, and says of it what a run would."""

import pytest

from odd_hosts import examine, failing


def test_doctor_launches_an_image_and_leaves_nothing(contained):
    state = contained.mkdir("state")
    checks = examine(contained.within("env", f"XDG_STATE_HOME={state}/not/made/yet"))
    assert checks["images"]["works"], checks["images"]
    assert f"{state}/not/made/yet/hutch/images" in checks["images"]["detail"]
    assert "single user" not in checks
    assert not list(state.iterdir())


@pytest.mark.ordinary
def test_without_subordinate_ids_doctor_names_the_fix_and_tries_a_single_user(hutch, busybox):
    hide = ("--dev-bind", "/", "/", "--ro-bind", hutch.write("no-ids"), "/etc/subuid")
    without_ids = hutch.within("bwrap", *hide)
    checks = examine(without_ids)
    assert [checks[name]["works"] for name in ("images", "single user")] == [False, True]
    assert "usermod" in checks["images"]["detail"]
    without_ids.run("--image", busybox, "true").assert_refused(checks["images"]["detail"])


@pytest.mark.once
def test_doctor_finds_out_when_the_root_cant_be_mounted(contained):
    checks = examine(failing(contained, "mount"))
    assert not checks["images"]["works"]
    assert not checks["single user"]["works"]
