"""The manual's pages, and what their Markdown holds."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
#: Blocks that can't run by themselves. One with no language shows output.
EXCERPTS = ("", "text", "cpp", "cmake", "toml", "json")


@dataclass
class Example:
    """A Python block, or one `opsmith` command of a shell block."""

    line: int
    text: str
    is_command: bool
    shown: str = ""  #: its output on the page: a console's next lines, or a `text` block that follows


def text_of(page):
    return page.read_text(encoding="utf-8")


def prose_of(page):
    return FENCED.sub("", text_of(page))


def blocks_of(page):
    """The first line's number, the language and the content of each."""
    text = text_of(page)
    for block in FENCED.finditer(text):
        content = re.sub(f"(?m)^{block[1]}", "", block[3])
        yield text.count("\n", 0, block.start(3)) + 1, block[2], content


def examples_of(page):
    examples = []
    for start, language, content in blocks_of(page):
        if language == "python":
            examples.append(Example(start, content, is_command=False))
        elif language == "text" and examples:
            examples[-1].shown = content
        elif language in ("sh", "console"):
            examples += _commands_in(content, start, prompt="$ " if language == "console" else "")
        elif language not in EXCERPTS:
            raise ValueError(f"{page}:{start}: a block marked {language!r} would go unrun")
    return examples


def _commands_in(block, start, prompt):
    commands = []
    for number, line in enumerate(block.replace("\\\n", "").splitlines(), start):
        if line.startswith(prompt):
            typed = re.sub(r"\s+#.*", "", line.removeprefix(prompt))
            commands += [Example(number, part.strip(), is_command=True) for part in typed.split("&&")]
        else:
            commands[-1].shown += f"{line}\n"
    return [command for command in commands if re.match(r"(\w+=\S* )*opsmith ", command.text)]


def rows_of(text):
    """The cells of every table's rows, without the headings."""
    bodies = re.findall(r"^\|[-|]+\|\n((?:\|.*\n)+)", text, re.MULTILINE)
    return [[cell.strip() for cell in row.split("|")[1:-1]] for body in bodies for row in body.splitlines()]
