from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

SOAKING = settings().max_examples > 200


def run(machine, examples):
    """Runs a machine, ten times as long in a soak. A failure is not shrunk: some are expected."""
    run_state_machine_as_test(
        machine,
        settings=settings(
            max_examples=examples * (10 if SOAKING else 1),
            phases=[Phase.generate],
            report_multiple_bugs=False,
        ),
    )
