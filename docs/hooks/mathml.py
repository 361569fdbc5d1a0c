"""Typeset formulas as MathML while the site is built, so that it needs no script and can be read offline."""

import html
import re

from latex2mathml.converter import convert

# What pymdownx.arithmatex makes of $...$ and of $$...$$.
FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def _typeset(match: re.Match) -> str:
    tag, latex = match.groups()
    mathml = convert(html.unescape(latex), display="block" if tag == "div" else "inline")
    return f'<{tag} class="arithmatex">{mathml}</{tag}>'


def on_page_content(content: str, **_: object) -> str:
    return FORMULA.sub(_typeset, content)
