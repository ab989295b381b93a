"""A verdict, and the buttons that carry out its remedy."""

from ...store.budget import AUTOMATIC
from ...timing import remedies
from ...timing.verdicts import Verdict
from .markup import button, text

_WORDS = {
    remedies.PIN: "Pin it",
    remedies.PRELOAD: "Preload it",
    remedies.OPTIMISE: "Optimise it",
    remedies.STAGE: "Stage it",
}


def render_verdict(verdict: Verdict, buttons: str = "") -> str:
    style = "warmload-verdict" + " warmload-fine" * (verdict.cause == "none" or verdict.is_remedied)
    advice = f"<p>{text(verdict.advice)}</p>" if verdict.advice else ""
    return (
        f'<div class="{style}" data-key="{verdict.cause} {text(verdict.subject)}">'
        f"<p><b>{text(verdict.finding)}</b></p>{advice}{buttons}</div>"
    )


def render_remedy(verdict: Verdict, held_bytes: int, *, is_main: bool = False) -> str:
    """With its buttons. Against swapping, the budget that it proposes is half of what the cache holds."""

    def one(action: str) -> str:
        is_first = is_main and action == verdict.actions[0]
        if action != remedies.BUDGET:
            return button(_WORDS[action], action, {"name": verdict.subject, "role": verdict.role}, is_main=is_first)
        if verdict.cause == "swap":
            return button("Lower the budget", action, f"{held_bytes / 2e9:.3g}", key=action, is_main=is_first)
        return button("Raise the budget", action, AUTOMATIC, key=action, is_main=is_first)

    buttons = "".join(map(one, verdict.actions))
    return render_verdict(verdict, buttons and f'<div class="warmload-bar">{buttons}</div>')
