"""The small pieces that the sections share."""

import html
import json
import re
import time

_TAG_OR_FIGURE = re.compile(r"(<[^>]*>)|(?<![\w#.])\d[\d.]* (?:ms|s|bytes|[kMG]B(?:/s)?)\b")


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
    why_off: str | None = None,
    is_pressed: bool | None = None,
    is_main: bool = False,
) -> str:
    """`subject` travels as JSON, which carries even a name that is not valid Unicode.

    `key` tells a redraw that it is the same button. One that is off keeps the focus, and says why when pressed.
    """
    attributes = {
        "class": "warmload-main" if is_main else None,
        "data-action": action,
        "data-subject": json.dumps(subject),
        "data-key": key or f"{action} {json.dumps(subject)}",
        "aria-disabled": str(bool(why_off)).lower(),
        "title": why_off,
        "aria-label": label,
        "aria-pressed": None if is_pressed is None else str(is_pressed).lower(),
    }
    written = "".join(f' {name}="{text(value)}"' for name, value in attributes.items() if value)
    return f'<button type="button"{written}>{text(words)}</button>'


def file_name(name: str) -> str:
    return f'<span class="warmload-name">{text(name)}</span>'


def with_unbroken_figures(markup: str) -> str:
    """A number stays on one line with its unit."""
    return _TAG_OR_FIGURE.sub(lambda found: found[1] or f'<span class="warmload-figure">{found[0]}</span>', markup)


def moment(unix_time: float) -> str:
    try:
        then = time.localtime(unix_time)
    except (OverflowError, OSError):
        return ""
    return time.strftime("%H:%M:%S" if then[:3] == time.localtime()[:3] else "%Y-%m-%d %H:%M", then)
