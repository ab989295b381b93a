"""The small pieces that the sections share."""

import html
import json
import time


def text(words: str) -> str:
    return html.escape(words.encode("utf-8", "replace").decode())


def quiet(words: str) -> str:
    return f'<p class="warmload-quiet">{text(words)}</p>'


def notice(words: str) -> str:
    return f'<p class="warmload-notice">{text(words)}</p>'


def badge(style: str, words: str) -> str:
    return f'<span class="warmload-badge warmload-{text(style)}">{text(words)}</span>'


def button(
    words: str,
    action: str,
    subject: object = None,
    *,
    label: str = "",
    key: str = "",
    off: bool = False,
    is_pressed: bool | None = None,
) -> str:
    """`subject` travels as JSON, which carries even a name that is not valid Unicode.

    `key` finds the button again after a redraw. One that is `off` can still have the focus.
    """
    subject_json = text(json.dumps(subject))
    return (
        f'<button type="button" data-action="{action}" data-subject="{subject_json}" '
        f'data-key="{key or action} {subject_json}" aria-disabled="{str(off).lower()}"'
        + (f' aria-label="{text(label)}"' if label else "")
        + (f' aria-pressed="{str(is_pressed).lower()}"' if is_pressed is not None else "")
        + f">{words}</button>"
    )


def moment(unix_time: float) -> str:
    try:
        then = time.localtime(unix_time)
    except (OverflowError, OSError):
        return ""
    return time.strftime("%H:%M:%S" if then[:3] == time.localtime()[:3] else "%Y-%m-%d %H:%M", then)
