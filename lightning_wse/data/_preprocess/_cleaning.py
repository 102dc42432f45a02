"""Repairs text before it is tokenized."""

import re
import unicodedata

import ftfy

from lightning_wse.data._preprocess._config import Processing

# ftfy takes as long as a tokenizer. In ASCII with typeset quotes, dashes and dots, it has nothing to decode.
_SUSPECT = re.compile(r"[^\t\n -~\u2018\u2019\u201c\u201d\u2013\u2014\u2026]")
_ENTITY = re.compile(r"&[#\w]")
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
    if settings.use_ftfy:
        text = _repaired(text, ftfy.TextFixerConfig(normalization=settings.ftfy_normalizer, explain=False))
    for pattern, replacement in _WIKITEXT if settings.wikitext_detokenize else ():
        text = pattern.sub(replacement, text)
    return text


def _repaired(text: str, config: ftfy.TextFixerConfig) -> str:
    """What `ftfy.fix_text` gives, which also goes line by line, and leaves entities alone after the first tag."""
    if _is_simple(text):
        return _straightened(text, config)
    lines, in_html = [], False
    for line in re.findall(r"[^\n]*\n|[^\n]+", text):
        if "<" in line and not in_html:
            config, in_html = config._replace(unescape_html=False), True
        lines.append(_straightened(line, config) if _is_simple(line) else ftfy.fix_text(line, config))
    return "".join(lines)


def _is_simple(text: str) -> bool:
    return not (_SUSPECT.search(text) or _ENTITY.search(text))


def _straightened(text: str, config: ftfy.TextFixerConfig) -> str:
    if text.isascii():
        return text
    text = ftfy.fixes.uncurl_quotes(text)
    return unicodedata.normalize(config.normalization, text) if config.normalization else text
