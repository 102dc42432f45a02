"""Repairs text before it is tokenized."""

import re

import ftfy

from lightning_wse.data._preprocess._config import Processing

# ftfy takes far longer than a tokenizer, and changes no ASCII text that lacks these.
_SUSPECT = re.compile(r"[^\t\n -%'-~]|&[#\w]")
_WIKITEXT = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r" @([-,.])@ ", r"\1"),
        (r" ([:;.!?,])(?=\s|$)", r"\1"),
        (r"([(\[{]) +", r"\1"),
        (r" +([)\]}])", r"\1"),
        (r'" ([^"\n]*?) "', r'"\1"'),
        (r" 's\b", "'s"),
        (r"(?<==) (?==)", ""),
        (r" ° ", "°"),
        (r" ?\n ?", "\n"),
    )
]


def cleaned(text: str, settings: Processing) -> str:
    if settings.use_ftfy and _SUSPECT.search(text):
        text = _repaired(text, ftfy.TextFixerConfig(normalization=settings.ftfy_normalizer, explain=False))
    for pattern, replacement in _WIKITEXT if settings.wikitext_detokenize else ():
        text = pattern.sub(replacement, text)
    return text


def _repaired(text: str, config: ftfy.TextFixerConfig) -> str:
    """What `ftfy.fix_text` gives, which also goes line by line, and leaves entities alone after the first tag."""
    lines, in_html = [], False
    for line in re.findall(r"[^\n]*\n|[^\n]+", text):
        if "<" in line and not in_html:
            config, in_html = config._replace(unescape_html=False), True
        lines.append(ftfy.fix_text(line, config) if _SUSPECT.search(line) else line)
    return "".join(lines)
