"""The shell of a page that fetches nothing."""

from html import escape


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
