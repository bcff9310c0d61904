"""--env and --cwd, and where a command starts without them."""


def variables(hutch, *options, **how):
    return dict(line.split("=", 1) for line in hutch.run(*options, "env", **how).out.splitlines())


def test_environment_is_small_and_usable(hutch):
    env = variables(hutch, env={"LANG": "tlh", "LD_LIBRARY_PATH": "/x", "HTTPS_PROXY": "x"})
    assert (env["HOME"], env["LANG"]) == ("/home/user", "C.UTF-8")
    assert "/usr/bin" in env["PATH"].split(":")
    assert str(hutch.binary.parent) not in env["PATH"]
    assert env.keys().isdisjoint({"LD_LIBRARY_PATH", "HTTPS_PROXY"})


def test_variables_are_set_passed_on_and_replaced(hutch):
    options = ["--env=SET=a=b c", "--env=EMPTY=", "--env=PASSED", "--env=LANG=C", "--env=LANG=de"]
    env = variables(hutch, *options, env={"PASSED": "on", "SET": "host"})
    assert [env[name] for name in ("SET", "EMPTY", "PASSED", "LANG")] == ["a=b c", "", "on", "de"]


def test_command_is_looked_up_on_the_sandboxs_path(hutch):
    hutch.write("bin/greet", "#!/bin/sh\necho hi\n", mode=0o755)
    assert hutch.run("--ro", "bin:/tools", "greet").code == 127
    assert hutch.run("--ro", "bin:/tools", "--env", "PATH=/usr/bin:/tools", "greet").out == "hi"


def test_command_starts_in_the_callers_folder_only_if_it_is_granted(hutch):
    below = hutch.mkdir("project/src")
    assert hutch.run("pwd", cwd=below).out == "/home/user"
    assert hutch.run("--ro", ".", "pwd", cwd=below).out == str(below)
    assert hutch.run("--ro", below.parent, "pwd", cwd=below).out == str(below)


def test_starting_folder_can_be_chosen(hutch):
    hutch.write("data/sub/run", "#!/bin/sh\npwd\n", mode=0o755)
    assert hutch.run("--cwd", "/tmp", "pwd").out == "/tmp"
    assert hutch.run("--ro", "data:/data", "--cwd", "/data/sub", "./run").out == "/data/sub"


def test_starting_folder_must_exist_inside(hutch):
    folder = hutch.mkdir("ungranted")
    hutch.run("--cwd", folder, "pwd").assert_refused(folder)


def test_files_dropped_from_the_working_folder_are_mentioned(hutch):
    assert len(hutch.run("touch", "result.txt").messages("--rw")) == 1
    assert hutch.run("touch", "/tmp/scratch").messages("--rw") == []
    assert hutch.run("--rw", ".", "touch", "result.txt").messages("--rw") == []
