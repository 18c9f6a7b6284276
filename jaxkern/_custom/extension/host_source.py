"""One file of an extension as plain C++ for the host.

It is preprocessed first, with the user's headers and no others, so macros hide nothing from the
edits. Those keep the number of each line.
"""

import bisect
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence

from jaxkern._jit.cpp import preprocessor
from jaxkern._jit.cpp.source import Edit

INCLUDE_MARK = "jaxkern_includes"
LOCAL_TYPE = "JaxkernLocal"
_LINE_MARK = re.compile(r'# (\d+) "((?:\\.|[^"\\])*)"')
_INCLUDED = re.compile(rf'{INCLUDE_MARK} "(.*)"')
_STRUCTURE = re.compile(r"[({;]")
_ATTRIBUTE = re.compile(
    r"\b(__align__|alignas|__attribute__|__launch_bounds__|C10_LAUNCH_BOUNDS_\d|__maxnreg__)\s*(?=\()"
)
_BINDER = re.compile(r"\b(PYBIND11_MODULE|TORCH_LIBRARY\w*)\s*\(")
_LAUNCH = re.compile(r"(?<!operator)<<\s*<")
_END_OF_CONFIGURATION = re.compile(r">>\s*>(?=\s*\()")
_QUALIFIERS = {"const", "volatile", "struct", "typename", "__restrict", "__restrict__"}
_TYPE_WORDS = {"int", "long", "short", "char", "unsigned", "float", "double", "bool"}


@dataclasses.dataclass(frozen=True)
class _Item:
    """A declaration. Only a function's definition has a `body`, which is where that starts."""

    start: int
    end: int
    body: int | None = None


@dataclasses.dataclass
class HostSource:
    """
    Attributes:
      name: that of the file which the compiler gets.
      places: for each line of `text`, the user's file and line.
      headers: what it includes, apart from the user's files.
      unbound: the compiler's message for each name whose binding was left out.
    """

    name: str
    text: str
    places: list[str]
    headers: list[str]
    unbound: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, name: str, preprocessed: str) -> "HostSource":
        lines, places, path, number = list[str](), list[str](), "", 0
        for line in preprocessed.split("\n"):
            if mark := _LINE_MARK.match(line):
                number, path = int(mark[1]), re.sub(r"\\(.)", r"\1", mark[2])
                continue
            if (line.strip() and not line.startswith("#pragma")) or line.startswith("#pragma pack"):
                # One statement on a line lets a line's number tell whose an error is.
                ends = [m.end() for m in re.finditer("[;{}]", preprocessor.without_comments(line))]
                parts = [line[a:b] for a, b in itertools.pairwise([0, *ends, len(line)]) if a < b]
                lines += parts
                places += [f"{path}:{number}"] * len(parts)
            number += 1
        text = "\n".join(lines)
        own = cls(
            name, _INCLUDED.sub("", text), places, list(dict.fromkeys(_INCLUDED.findall(text)))
        )
        own._edit(list(_stubs(name, preprocessor.without_comments(own.text))))
        own._edit(list(_launches(own.text)))
        return own

    def leave_out(self, errors: dict[int, str]) -> None:
        """Removes what has these errors, by line. A function stays, and raises the error if called.

        So code that needs more than jaxkern stands in for harms only the calls that reach it.
        """
        code, edits = preprocessor.without_comments(self.text), dict[int, Edit]()
        items = sorted(_items(code, 0, len(code)), key=lambda item: item.start)
        starts = [item.start for item in items]
        line_starts = [0, *(m.end() for m in re.finditer("\n", code)), len(code) + 1]
        for line, message in errors.items():
            last = line_starts[line - 1] + max(
                len(code[line_starts[line - 1] : line_starts[line]].rstrip()) - 1, 0
            )
            around = (x for x in reversed(items[: bisect.bisect(starts, last)]) if x.end > last)
            if not (item := next(around, None)):
                continue
            is_in_body = item.body is not None and last > item.body
            if is_in_body and _BINDER.search(code, item.start, item.body or 0):
                statements = _items(code, (item.body or 0) + 1, item.end - 1)
                item = next((x for x in statements if x.end > last), item)
                if name := re.search(r'"(\w+)', self.text[item.start : item.end]):
                    self.unbound.setdefault(name[1], message)
                edit = item.start, item.end, ""
            elif is_in_body and "extension::fail" not in code[item.start : item.end]:
                quoted = "".join(f"\\{byte:03o}" for byte in message.encode())
                call = f'jaxkern::extension::fail("uncompiled", at::Site(), {{"{quoted}"}});'
                edit = item.body or 0, item.end, f"{{ {call} }}"
            else:
                edit = item.start, item.end, ""
            edits.setdefault(edit[0], edit)
        self._edit(list(edits.values()))

    def _edit(self, edits: Sequence[Edit]) -> None:
        def with_its_lines(start: int, end: int, new: str) -> Edit:
            return start, end, new + "\n" * (self.text.count("\n", start, end) - new.count("\n"))

        self.text = preprocessor.edited(self.text, itertools.starmap(with_its_lines, edits))


def _items(code: str, start: int, end: int, is_class: bool = False) -> Iterator[_Item]:
    """The declarations at namespace scope, and of a class's members those with a body."""
    position = start
    while found := _STRUCTURE.search(code, position, end):
        if found[0] == ";":
            yield from [_Item(start, found.end())] * (not is_class)
            start = position = found.end()
            continue
        position = preprocessor.end_of_brackets(code, found.start())
        if found[0] == "(":
            continue
        head = _without_attributes(code[start : found.start()])
        outside = re.sub(r"\(.*\)", "()", _without_template(head), flags=re.DOTALL)
        if re.search(r'\bnamespace\b[\w\s:]*$|\bextern\s*""\s*$', head):
            yield from _items(code, found.end(), position - 1)
            start = position
        elif "(" not in outside or (re.search(r"=", outside) and "operator" not in outside):
            if re.search(r"\b(struct|class|union)\b", outside):
                yield from _items(code, found.end(), position - 1, is_class=True)
        elif not re.compile(r"\s*[,{]").match(code, position):  # Or it initialises a member.
            yield _Item(start, position, found.start())
            start = position


def _without_attributes(head: str) -> str:
    spans = [
        (m.start(), preprocessor.end_of_brackets(head, m.end())) for m in _ATTRIBUTE.finditer(head)
    ]
    return preprocessor.edited(head, [(a, b, preprocessor.blank(head[a:b])) for a, b in spans])


def _without_template(head: str) -> str:
    """Its parameters may have defaults, and their `=` is no initialiser's."""
    while (shorter := re.sub(r"<[^<>]*>", "", head)) != head and "template" in head:
        head = shorter
    return head


def _stubs(unit: str, code: str) -> Iterator[Edit]:
    """Device code goes, and a kernel reports its arguments."""
    for item in _items(code, 0, len(code)):
        if item.body is None:
            continue
        head = _without_attributes(code[item.start : item.body])
        if "__global__" in head:
            end = head.rindex(")")
            start = preprocessor.start_of_brackets(head, end + 1, "()") + 1
            names, offset = [], item.start + start
            for i, (text, position) in enumerate(_parameters(head[start:end])):
                name = _name_of(text) or f"jaxkern_unnamed{i}"
                names.append(name + "..." * ("..." in text))
                if not _name_of(text):
                    yield offset + position, offset + position, f" {name}"
            arguments = ", ".join([f'"{unit}"', f"typeid({LOCAL_TYPE})", *names])
            call = f"jaxkern::extension::record_launch({arguments});"
            yield item.body, item.end, f"{{ struct {LOCAL_TYPE} {{}}; {call} }}"
        elif re.search(r"\b(__device__|C10_DEVICE)\b", head) and not re.search(
            r"\b(__host__|constexpr)\b", head
        ):
            yield item.body, item.end, "{ __builtin_trap(); }"


def _parameters(listed: str) -> Iterator[tuple[str, int]]:
    """Each without its default or its extents, and the offset at which that ends."""
    position = 0
    for parameter in preprocessor.split_at_commas(listed):
        position = listed.index(parameter, position)
        if (text := re.split(r"[=\[]", parameter)[0].rstrip()) not in ("", "void"):
            yield text, position + len(text)
        position += len(parameter)


def _name_of(parameter: str) -> str | None:
    words = [word for word in preprocessor.IDENTIFIER.findall(parameter) if word not in _QUALIFIERS]
    last = re.search(r"(?<![:\w])\w+$", parameter)
    is_name = last and len(words) > 1 and last[0] not in _QUALIFIERS | _TYPE_WORDS
    return last[0] if last and is_name else None


def _launches(text: str) -> Iterator[Edit]:
    """`f<<<a, b>>>(x)` becomes `(configure(site, a, b), f(x))`."""
    code = preprocessor.without_comments(text)
    for opening in _LAUNCH.finditer(code):
        if not (closing := _END_OF_CONFIGURATION.search(code, opening.end())):
            continue
        start, end = (
            _start_of_callee(code, opening.start()),
            preprocessor.end_of_brackets(code, closing.end()),
        )
        configure = (
            f"jaxkern::extension::configure(at::Site(), {text[opening.end() : closing.start()]})"
        )
        yield start, closing.end(), f"({configure}, {text[start : opening.start()]}"
        yield end, end, ")"


def _start_of_callee(code: str, end: int) -> int:
    """A callee is in parentheses, or is a name with scopes, subscripts or template arguments."""
    while True:
        while code[end - 1].isspace():
            end -= 1
        if pair := {">": "<>", "]": "[]", ")": "()"}.get(code[end - 1]):
            end = preprocessor.start_of_brackets(code, end, pair)
            if pair == "()":
                return end
            continue
        while code[end - 1].isalnum() or code[end - 1] == "_":
            end -= 1
        if not (joint := re.search(r"(::|\.|->)\s*(template\s+)?$", code[max(end - 32, 0) : end])):
            return end
        end -= len(joint[0])
        if not re.search(r"[\w>\]]$", code[end - 1 : end]):
            return end
