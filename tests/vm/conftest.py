"""Each guest here is emulated, and all have one size, so that each caller boots only one."""

import os

import pytest

import vms


@pytest.fixture(scope="session")
def kernel(public_folder):
    yield vms.kernel_in(public_folder / "kernel")
    for uid in CALLERS | {os.geteuid()}:
        vms.forget_guests(uid)


@pytest.fixture(scope="session")
def new_kernel(public_folder):
    return vms.kernel_in(public_folder / "new-kernel", "backports")


CALLERS = set()


@pytest.fixture
def vm(hutch, kernel):
    """The options."""
    CALLERS.add(hutch.caller.uid)
    return "--vm", "--vm-emulated", f"--vm-kernel={kernel}", f"--memory={vms.MEMORY}"


@pytest.fixture
def in_vm(sdk, kernel):
    """The same as the SDK's keywords."""
    return {"vm": True, "vm_emulated": True, "vm_kernel": kernel, "memory": vms.MEMORY}


@pytest.fixture(params=["kernel", "new_kernel"])
def each_vm(request, vm):
    return *vm[:2], f"--vm-kernel={request.getfixturevalue(request.param)}", vm[3]
