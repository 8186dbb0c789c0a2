"""What the hook and the settings that run it agree on."""

CLIENTS = ("claude-code", "codex")
TURN_ENDS = ("Stop", "SubagentStop", "SessionEnd")
WAIT_S = 120
"""For an approval."""
ANSWER_S = 30
"""For everything else."""


class Blocked(Exception):
    """Its text is shown to the model."""


def explained(error: BaseException) -> str:
    return str(error) if isinstance(error, Blocked) else f"the hook failed: {type(error).__name__}: {error}"
