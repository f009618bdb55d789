"""The shell of a page that fetches nothing, and sentences for one."""

import re
from html import escape

# A sentence that was cut short leaves its code open.
_CODE = re.compile(r"`([^`]*[^`\s](?=`)|[^`]*?…)`?")


def prose(text: str) -> str:
    """Sentences as HTML, with what they set between backticks as code."""
    return _CODE.sub(r"<code>\1</code>", escape(text))


def quoting(sentence: str) -> str:
    """As `prose`, for a sentence that quotes one line, which may have backticks of its own."""
    return re.sub(r"`(.*)`", r"<code>\1</code>", escape(sentence), flags=re.DOTALL)


def page(title: str, body: str, style: str, *, scripts: bool = False) -> str:
    allowed = "style-src 'unsafe-inline'; img-src data:" + "; script-src 'unsafe-inline'" * scripts
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; {allowed}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
<title>{escape(title)}</title>
<style>body {{ font-family: system-ui, sans-serif }} {style}</style>
</head>
<body>
{body}
</body>
</html>
"""
