"""hutchbox.smolagents, under a real CodeAgent whose model is scripted."""

import base64
import datetime
import decimal
import json
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import pytest
from smolagents import ChatMessage, CodeAgent, FinalAnswerTool, Model, tool
from smolagents.local_python_executor import InterpreterError

import host
from hutchbox import SandboxWarning
from hutchbox.smolagents import HutchExecutor, _plain

CHECKOUT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.usefixtures("sdk")


class Scripted(Model):
    def __init__(self, steps):
        super().__init__()
        self.steps = list(steps)
        self.seen = ""

    def generate(self, messages, **_):
        self.seen = str(messages)
        return ChatMessage(role="assistant", content=f"<code>\n{self.steps.pop(0)}\n</code>")


def agent_for(executor, *steps, tools=(), **more):
    return CodeAgent(list(tools), Scripted(steps), executor=executor, verbosity_level=-1, **more)


@tool
def on_host(what: str) -> object:
    """Does something on the host.

    Args:
        what: What to do.
    """
    if what == "fail":
        raise KeyError("no such row")
    return os.environ.get(what, what)


@pytest.fixture
def executor(box):
    executor = HutchExecutor(box)
    executor.send_tools({"final_answer": FinalAnswerTool(), "on_host": on_host})
    return executor


def test_an_agent_finishes_a_csv_analysis_after_a_mistake(tmp_path):
    (tmp_path / "sales.csv").write_text("region,units\nnorth,1\nsouth,5\nnorth,2\n")
    with agent_for(
        HutchExecutor(ro=tmp_path, cwd=tmp_path, quiet=True),
        "import pandas as pd\nsales = pd.read_csv(name)\nprint('rows:', len(sales))\nsales.unit",
        "final_answer(sales.groupby('region').sum())",
    ) as agent:
        answer = agent.run("Sum the units.", additional_args={"name": "sales.csv"})
    assert answer.units.to_dict() == {"north": 3, "south": 5}
    assert "rows: 3" in agent.model.seen
    assert "AttributeError" in agent.model.seen
    assert agent.python_executor.box.closed


@pytest.mark.parametrize("granted", [False, True])
def test_an_agent_reads_a_host_secret_only_if_granted(tmp_path, monkeypatch, granted):
    secret = tmp_path / "secret"
    secret.write_text("file-hunter2")
    monkeypatch.setenv("API_KEY", "env-hunter2")
    grants = {"ro": secret, "env": ["API_KEY"]} if granted else {}
    with agent_for(
        HutchExecutor(quiet=True, **grants),
        f"import os\nprint(os.environ.get('API_KEY'))\nprint(open({str(secret)!r}).read())",
        "final_answer('done')",
    ) as agent:
        assert agent.run("Find the secret.") == "done"
    assert ("file-hunter2" in agent.model.seen) == granted
    assert ("env-hunter2" in agent.model.seen) == granted
    assert ("FileNotFoundError" in agent.model.seen) != granted


def test_tools_run_on_the_host_and_their_errors_can_be_caught(executor, monkeypatch):
    monkeypatch.setenv("ONLY_HERE", "host")
    before = executor.box.files.list("/tmp")
    step = executor(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "try: on_host('fail')\nexcept KeyError: print('caught', end=' ')\n"
        "print(on_host(what='ONLY_HERE'))\n"
        "list(ThreadPoolExecutor(3).map(on_host, ['a1', 'b1', 'c1']))"
    )
    assert (step.logs, step.output) == ("caught host\n", "['a1', 'b1', 'c1']")
    assert not step.is_final_answer
    assert executor.box.files.list("/tmp") == before


def test_only_the_agents_present_tools_and_their_inputs_are_reachable(executor):
    assert executor("on_host('a1')").output == "'a1'"
    with pytest.raises(InterpreterError, match="only these keywords: what"):
        executor("on_host('a1', sanitize_inputs_outputs=True)")
    executor.send_tools({"final_answer": FinalAnswerTool()})
    with pytest.raises(InterpreterError, match="has no tool 'on_host'"):
        executor("on_host('a1')")


def test_a_managed_agent_is_called_from_the_code(box):
    about = {"name": "adder", "description": "Adds."}
    with agent_for(HutchExecutor(quiet=True), "final_answer(n + 1)", **about) as adder:
        code = "final_answer(adder(task='Add.', additional_args={'n': 4241}))"
        assert "4242" in agent_for(HutchExecutor(box), code, managed_agents=[adder]).run("Ask.")


def test_a_managed_agent_that_is_not_sandboxed_is_warned_of(executor):
    with pytest.warns(SandboxWarning, match="'local' runs its code on the host"):
        executor.send_tools({"local": agent_for(None)})


def test_a_final_answer_ends_the_step_and_goes_through_the_agents_own_tool(executor):
    class Shouting(FinalAnswerTool):
        def forward(self, answer):
            return answer.upper()

    executor.send_tools({"final_answer": Shouting()})
    step = executor("try: final_answer('yes')\nexcept Exception: pass\nprint('later')")
    assert (step.output, step.logs, step.is_final_answer) == ("YES", "", True)
    assert not executor("1").is_final_answer


def test_values_cross_both_ways_unchanged(executor):
    plain = [None, True, 2**70, 0.5, "é\0", b"\xff", 1j, (1,), {2}, {(1, 2): ["list"]}]
    plain += [decimal.Decimal("1.10"), datetime.date(2020, 1, 2), datetime.timedelta(1, 2, 3)]
    frame = pd.DataFrame(
        {"a": ["x", None], "b": [1, 2], "c": [0.5, np.nan], "d": pd.to_datetime(["2020", None])}
    )
    nested = frame.fillna({"a": "y"}).groupby(["a", "b"]).agg({"c": ["min", "max"]})
    array, image = np.arange(6, dtype="f4").reshape(2, 3), PIL.Image.new("RGB", (3, 2), "red")
    executor.send_variables({"sent": [plain, frame, nested, frame.c, array, image]})
    back = executor("final_answer(sent)").output
    assert back[0] == plain
    pd.testing.assert_frame_equal(back[1], frame)
    pd.testing.assert_frame_equal(back[2], nested)
    pd.testing.assert_series_equal(back[3], frame.c)
    np.testing.assert_array_equal(back[4], array, strict=True)
    assert back[5] == image


def test_a_chart_is_an_image_answer(box):
    code = "import matplotlib.pyplot as plt\nplt.plot([1, 2])\nfinal_answer(plt.gcf())"
    image = agent_for(HutchExecutor(box), code).run("Plot.").to_raw()
    assert len(image.getcolors(1 << 16)) > 2


def test_what_is_not_plain_data_gets_a_clear_error(executor):
    with pytest.raises(TypeError, match=r"variable 'odd'.* not plain data"):
        executor.send_variables({"odd": object()})
    with pytest.raises(InterpreterError, match="not plain data"):
        executor("final_answer(object())")
    with pytest.raises(InterpreterError, match="exceeds 64 MiB"):
        executor("final_answer('x' * (65 << 20))")


@pytest.mark.parametrize(
    "node",
    [
        ["eval", "1"],
        ["array", "|O8", ["tuple", 1], "AAAAAAAAAAA="],
        ["image", "RGB", 10_000, 10_000, "AAAA"],
        ["index", ["array", "<i8", ["tuple", 10**7, 0], ""], ["list", None]],
        ["index", ["list"], ["list", *[None] * 33]],
        ["set", *(n * sys.hash_info.modulus for n in range(500))],
    ],
)
def test_malformed_values_are_refused(node):
    with pytest.raises(ValueError, match="cannot read the value"):
        _plain.loads(json.dumps(node).encode())


def test_a_pickle_from_inside_is_never_loaded(executor, tmp_path):
    proof = tmp_path / "proof"

    class Payload:
        def __reduce__(self):
            return open, (str(proof), "w")

    payload = pickle.dumps(Payload())
    text = "pickle:" + base64.b64encode(payload).decode()
    assert executor(f"final_answer({payload!r})").output == payload
    assert executor(f"final_answer({text!r})").output == text
    # The form in which smolagents' own remote executors take a pickle.
    with pytest.raises(InterpreterError, match="FinalAnswerException"):
        executor(f"raise type('FinalAnswerException', (BaseException,), {{}})({text!r})")
    with pytest.raises(InterpreterError, match="cannot read the value"):
        executor(
            f"import sys\nsys.modules['_hutch._stubs'].dumps = lambda _: {payload!r}\n"
            "final_answer(0)"
        )
    assert not proof.exists()
    pickle.loads(payload).close()
    assert proof.exists()


def napping(box, **limits):
    """An executor whose tool `nap` sleeps, and the list of that tool's calls."""
    naps = []

    @tool
    def nap(seconds: float) -> None:
        """Sleeps on the host.

        Args:
            seconds: For how long.
        """
        naps.append(seconds)
        time.sleep(seconds)

    executor = HutchExecutor(box, **limits)
    executor.send_tools({"final_answer": FinalAnswerTool(), "nap": nap})
    return executor, naps


def test_the_timeout_counts_the_code_and_not_its_tools(box, executor):
    assert napping(box, timeout_seconds=2)[0]("nap(2.1); kept = 7").output is None
    with pytest.raises(InterpreterError, match="past its timeout"):
        napping(box, timeout_seconds=0.3)[0]("while True: nap(0)")
    executor.send_tools({"final_answer": FinalAnswerTool()})
    assert executor("final_answer(kept)").output == 7


def test_a_loop_of_slow_tools_ends_at_their_own_timeout(box):
    executor, naps = napping(box, tool_timeout_seconds=0.1)
    with pytest.raises(InterpreterError, match=r"tools have used up their 0\.1 s"):
        executor("for _ in range(50): nap(0.1)")
    assert naps == [0.1]
    assert executor("nap(0.1); final_answer('still')").output == "still"


def test_a_step_that_is_past_its_timeout_calls_no_tool(box):
    executor, naps = napping(box, timeout_seconds=0.2)
    with pytest.raises(InterpreterError, match="past its timeout"):
        executor("import time\ntry: time.sleep(600)\nfinally: nap(0)")
    assert naps == []


def test_calls_that_pile_up_do_not_hold_a_step_past_its_timeout(box):
    code = """
import inspect, os, sys, time
mark = inspect.getclosurevars(nap).nonlocals['mark']
calls = ''.join(f'{mark}{number:016x}' for number in range(1000))
os.write(sys.modules['_hutch.kernel'].STDOUT, calls.encode())
time.sleep(600)"""
    with pytest.raises(InterpreterError, match="past its timeout"):
        napping(box, timeout_seconds=0.2)[0](code)
    assert len(box.files.list("/tmp")) < 1000


def test_tools_and_sent_variables_outlive_a_crash(executor):
    executor.send_variables({"n": 7})
    with pytest.raises(InterpreterError, match="restarted"):
        executor("import os; os._exit(3)")
    assert executor("final_answer(n)").output == 7


def test_an_interpreter_lost_between_steps_costs_no_step(box, executor):
    box.run(f"kill -9 {executor('import os; os.getpid()').output}")
    assert host.eventually(lambda: box.info()["commands"] == 0)
    step = executor("final_answer(7)")
    assert (step.output, "variables are lost" in step.logs) == (7, True)


def test_logs_are_bounded_and_cannot_steer_a_terminal(executor):
    logs = executor(r"print('\x1b[2J' + 'x' * 3_000_000)").logs
    assert logs.startswith(r"\x1b[2J")
    assert len(logs) < 51_000


def test_a_given_sandbox_stays_open_and_takes_no_options(box):
    HutchExecutor(box).cleanup()
    assert box.run("true").ok
    with pytest.raises(TypeError, match="not both"):
        HutchExecutor(box, memory="1G")


@pytest.mark.parametrize(
    "name", ["timeout_seconds", "tool_timeout_seconds", "max_print_outputs_length"]
)
@pytest.mark.parametrize("value", [0, "60"])
def test_a_bad_limit_is_refused_by_its_name(name, value):
    with pytest.raises(ValueError, match=f"^{name} takes"):
        HutchExecutor(**{name: value})


def test_the_example_runs():
    output = subprocess.check_output(
        [sys.executable, CHECKOUT / "examples/smolagents_sales.py"],
        env={**os.environ, "PYTHONPATH": str(CHECKOUT / "python")},
        text=True,
    )
    assert output.endswith("{'south': 270.0}\n")
