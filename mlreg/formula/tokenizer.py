"""The tokens of a formula, and their translation from R syntax to Python."""

import ast
import functools
import itertools
import keyword
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from mlreg.errors import FormulaError
from mlreg.frames.adapter import match_name
from mlreg.limits import MAX_CHARACTERS, MAX_DEPTH

#: Replaces the @ of a caller's variable in a query.
VARIABLE_PREFIX = "_variable_"

_NAME_PATTERN = r"(?:[^\W\d]|\.(?=[^\W\d]))(?:[\w.]|[^\x00-\x7f\s‘’“”−×˜∼])*"
_TOKEN_PATTERN = re.compile(
    rf"""\s*(?:
      (?P<string>[rR]?(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'))
    | (?P<quoted>`(?:[^`\\]|\\.)*`)
    | (?P<number>(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][+-]?\d+)?L?)
    | (?:(?:base|stats|splines)::)?(?P<name>(?:\w+::(?=\w+\())?{_NAME_PATTERN})
    | (?P<operator>%in%|%%|%/%|\*\*|//|[<>=!]=|&&|\|\||[-+*/:^~%&|!<>=,.@])
    | (?P<open>[(\[{{]) | (?P<close>[)\]}}]) | (?P<other>\S)
    )""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE_PATTERN = re.compile(r"""(?P<valid>\\[\\'"abfnrtvxuUN0])|\\(?=.)""")
_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_OPERATOR_ALIASES = {"^": "**", "&&": "&", "||": "|"}
_KEYWORDS = {"and", "or", "not", "in", "is", "if", "else", "for", "lambda"}
_R_CONSTANTS = {"TRUE": "True", "FALSE": "False", "NULL": "None"} | dict.fromkeys(
    ["NA_real_", "NA_integer_", "NA_character_"], "NA"
)
#: As the value of a keyword argument, these don't refer to the caller's variables.
_R_BOOLEAN_ABBREVIATIONS = {("name", "T"): "True", ("name", "F"): "False"}
_R_FUNCTION_PREFIXES = "as.", "is.", "contr.", "complete."
#: The attributes of a column. Any other x.name that is not called is a column name.
_ACCESSORS = ".dt.", ".str", ".cat.", ".values", ".iloc", ".loc"
#: Python's keywords have the low precedence that these operators have in R.
_LOGICAL_OPERATORS = {"&": "and", "|": "or", "!": "not"}
_COMPARISONS = {"==", "!=", "<", "<=", ">", ">="}
#: The Python template of each of R's %op% operators.
_INFIX_TEMPLATES = {"%in%": "({} in {})", "%%": "({} % {})", "%/%": "({} // {})"}
#: The operators and separators whose precedence is below that of %op%.
_LOW_PRECEDENCE = {*_LOGICAL_OPERATORS, *_COMPARISONS, *"+-*/%,=", "//"}


class Token(NamedTuple):
    """A name, quoted name, string, number or operator, or a bracketed group.

    The `text` of a group is its opening bracket. The kind "python" marks generated
    code, which is not translated.
    """

    kind: str
    text: str
    children: tuple[Token, ...] = ()


type Tokens = tuple[Token, ...]


def tokenize(text: str) -> Tokens:
    """Split `text` into tokens, nested by brackets."""
    if len(text) > MAX_CHARACTERS:
        raise FormulaError(
            f"A formula may have at most {MAX_CHARACTERS:,} characters, "
            f"not {len(text):,}."
        )
    stack: list[tuple[str, list[Token]]] = [("", [])]
    for match in _TOKEN_PATTERN.finditer(text.rstrip()):
        kind = str(match.lastgroup)
        token_text = match[kind]
        if kind == "open":
            stack.append((token_text, []))
            if len(stack) > MAX_DEPTH + 1:
                raise FormulaError(f"A formula may nest at most {MAX_DEPTH} brackets.")
        elif kind == "close" and _CLOSING_BRACKETS.get(stack[-1][0]) == token_text:
            bracket, children = stack.pop()
            stack[-1][1].append(Token("group", bracket, tuple(children)))
        elif kind in ("close", "other"):
            context = text[max(0, match.end() - 30) : match.end()]
            raise FormulaError(
                f"The formula has an unexpected {token_text!r} at the end of "
                f"{context!r}. Check its brackets and quotes, and put a name that has "
                "special characters in backticks."
            )
        else:
            stack[-1][1].append(_create_token(kind, token_text))
    if len(stack) > 1:
        raise FormulaError(f"The formula has an unclosed {stack[-1][0]!r}.")
    return tuple(stack[0][1])


@functools.lru_cache(maxsize=1024)
def _create_token(kind: str, text: str) -> Token:
    if kind == "name" and "::" in text:
        raise FormulaError(
            f"{text} is from an unsupported R package. Only base::, stats:: and "
            "splines:: are accepted."
        )
    if kind == "quoted":
        return Token(kind, re.sub(r"\\([`\\])", r"\1", text[1:-1]))
    return Token(kind, _OPERATOR_ALIASES.get(text, text))


def create_column_token(name: str) -> Token:
    """Return the token of a column name, which is quoted if necessary."""
    is_identifier = re.fullmatch(_NAME_PATTERN, name) and not keyword.iskeyword(name)
    return Token("name" if is_identifier else "quoted", name)


def is_operator(token: Token, operators: Collection[str]) -> bool:
    """Whether `token` is one of `operators`."""
    return token.kind == "operator" and token.text in operators


def is_call(tokens: Sequence[Token], name: str) -> bool:
    """Whether `tokens` are exactly one call of the function `name`."""
    return [token[:2] for token in tokens] == [("name", name), ("group", "(")]


def _is_keyword(token: Token) -> bool:
    return token.kind == "name" and token.text in _KEYWORDS


def _ends_with_operand(tokens: Sequence[Token]) -> bool:
    is_delimiter = not tokens or tokens[-1].kind == "operator"
    return not (is_delimiter or _is_keyword(tokens[-1]))


def split_tokens(
    tokens: Tokens, operators: Collection[str]
) -> tuple[list[Tokens], list[str]]:
    """Split `tokens` at `operators`, and return the operands and the separators."""
    indices = [
        i for i, t in enumerate(tokens) if t.text in operators and t.kind == "operator"
    ]
    bounds = zip([-1, *indices], [*indices, len(tokens)], strict=True)
    return [tokens[i + 1 : j] for i, j in bounds], [tokens[i].text for i in indices]


def render_tokens(tokens: Tokens) -> str:
    """Join `tokens` with the spacing that patsy uses in the name of a factor."""
    fragments, follows_operand = [], False
    for kind, text, children in tokens:
        is_keyword = kind == "name" and text in _KEYWORDS and len(tokens) > 1
        is_binary = kind == "operator" and follows_operand
        if kind == "group":
            text += render_tokens(children) + _CLOSING_BRACKETS[text]
        elif kind == "quoted":
            text = "`" + re.sub(r"([`\\])", r"\\\1", text) + "`"
        elif kind == "operator" and text == ",":
            text = ", "
        elif is_keyword or (is_binary and text not in "=:."):
            text = " " * follows_operand + text + " "
        elif kind != "operator" and follows_operand and not text.startswith("."):
            text = " " + text
        fragments.append(text)
        follows_operand = kind != "operator" and not is_keyword
    return "".join(fragments).strip()


def canonicalize_tokens(tokens: Tokens) -> Tokens:
    """Normalize string literals, and convert ``Q("a b")`` to a quoted name."""
    canonical_tokens: list[Token] = []
    for token in tokens:
        if token.kind == "string":
            token = Token("string", repr(_parse_string(token.text)))
        elif token.kind == "group" and is_call((*canonical_tokens[-1:], token), "Q"):
            if [child.kind for child in token.children] not in (["string"], ["number"]):
                raise FormulaError("Q() takes the name of one column, in quotes.")
            kind, text, _ = token.children[0]
            canonical_tokens.pop()
            token = Token("quoted", _parse_string(text) if kind == "string" else text)
        elif token.kind == "group":
            token = token._replace(children=canonicalize_tokens(token.children))
        canonical_tokens.append(token)
    return tuple(canonical_tokens)


def compute_token_key(tokens: Tokens) -> tuple:
    """Return a key of canonical `tokens` that ignores whether names are quoted."""
    return tuple(
        ("name" if kind == "quoted" else kind, text, compute_token_key(children))
        for kind, text, children in tokens
    )


def _parse_string(text: str) -> str:
    if text[0] not in "rR":  # Escape unknown escape sequences, to avoid a warning.
        text = _ESCAPE_PATTERN.sub(lambda match: match["valid"] or r"\\", text)
    try:
        return ast.literal_eval(text)
    except SyntaxError, ValueError:
        raise FormulaError(f"The string {text} in the formula is not valid.") from None


def translate_expression(tokens: Tokens, columns: Collection[str]) -> str:
    """Translate an expression in a formula to Python, with columns as ``Q('name')``."""
    kind, text, _ = tokens[0]
    if len(tokens) == 1 and kind in ("name", "quoted") and text in columns:
        return f"Q({text!r})"
    _check_logic_precedence(tokens)
    return _rewrite_fillna(translate_query(tokens, columns))


def translate_query(tokens: Tokens, columns: Collection[str]) -> str:
    """Translate an expression in which & and | have R's low precedence to Python."""
    prefixed_tokens = _prefix_variables(canonicalize_tokens(tokens))
    source = _translate_group(prefixed_tokens, columns, "(")
    try:
        ast.parse(source, mode="eval")
    except SyntaxError, ValueError, RecursionError, MemoryError:
        raise FormulaError(
            f"{render_tokens(tokens)[:200]!r} is not a valid expression. Check its "
            "operators and commas, and put a name that has special characters in "
            "backticks."
        ) from None
    return source


def _translate_group(tokens: Tokens, columns: Collection[str], bracket: str) -> str:
    tokens = _group_negations(_rewrite_ranges(tokens) if bracket == "(" else tokens)
    fragments: list[str] = []
    operand_start, follows_operand = 0, False
    pending_infix = None  # The left operand and the template of a %op% operator.

    def apply_pending_infix() -> None:
        if pending_infix is not None:
            left, template = pending_infix
            right = " ".join(fragments[operand_start:])
            fragments[operand_start:] = [template.format(left, right)]

    for i, token in enumerate(tokens):
        text = token.text
        is_abbreviation = token[:2] in _R_BOOLEAN_ABBREVIATIONS and text not in columns
        if is_operator(token, _INFIX_TEMPLATES):
            apply_pending_infix()
            pending_infix = " ".join(fragments[operand_start:]), _INFIX_TEMPLATES[text]
            del fragments[operand_start:]
        elif is_operator(token, _LOW_PRECEDENCE) and (follows_operand or text == "!"):
            apply_pending_infix()
            fragments.append(_LOGICAL_OPERATORS.get(text, text))
            operand_start, pending_infix = len(fragments), None
        elif is_abbreviation and fragments[-1:] == ["="]:
            fragments.append(_R_BOOLEAN_ABBREVIATIONS[token[:2]])
        else:
            lookahead = tokens[i + 1 : i + 2]
            fragments += [_translate_token(token, lookahead, follows_operand, columns)]
        follows_operand = token.kind != "operator" and fragments[-1] not in _KEYWORDS
    apply_pending_infix()
    return " ".join(fragments)


def _translate_token(
    token: Token, lookahead: Tokens, follows_operand: bool, columns: Collection[str]
) -> str:
    kind, text, children = token
    if kind in ("name", "quoted"):
        text = match_name(text, columns)
    if kind == "group":
        contents = _translate_group(children, columns, text)
        return text + contents + _CLOSING_BRACKETS[text]
    if kind == "quoted":
        return f"Q({text!r})"
    if kind == "number":
        return text.removesuffix("L")
    if kind != "name" or follows_operand:  # An attribute, or a keyword such as `in`.
        return text
    if lookahead and is_operator(lookahead[0], {"="}):  # The name of an argument.
        return text.replace(".", "_").lower() if "." in text else text
    is_called = bool(lookahead) and lookahead[0][:2] == ("group", "(")
    return _translate_name(text, is_called, columns)


def _translate_name(name: str, is_called: bool, columns: Collection[str]) -> str:
    """Translate a column, a function, a module attribute or a column's attribute."""
    if name in columns and not is_called:
        return f"Q({name!r})"
    if name.startswith(_R_FUNCTION_PREFIXES):
        return name.replace(".", "_")
    prefix = name
    while (prefix := prefix.rpartition(".")[0]) and prefix != "np":
        if prefix in columns:
            suffix = name.removeprefix(prefix)
            is_attribute = is_called or suffix.startswith(_ACCESSORS)
            return f"Q({prefix!r}){suffix}" if is_attribute else f"Q({name!r})"
    if keyword.iskeyword(name) or all(
        part.isidentifier() and not keyword.iskeyword(part) for part in name.split(".")
    ):
        return _R_CONSTANTS.get(name, name)
    return f"Q({name!r})"


def _prefix_variables(tokens: Tokens) -> Tokens:
    """Replace each ``@name`` by one name that starts with `VARIABLE_PREFIX`."""
    new_tokens: list[Token] = []
    for token in tokens:
        follows_at = token.kind == "name" and new_tokens[-1:] == [
            Token("operator", "@")
        ]
        if follows_at and not _ends_with_operand(new_tokens[:-1]):
            new_tokens[-1] = Token("python", VARIABLE_PREFIX + token.text)
        else:
            new_tokens.append(
                token._replace(children=_prefix_variables(token.children))
            )
    return tuple(new_tokens)


def _rewrite_ranges(tokens: Tokens) -> Tokens:
    """Rewrite ``a:b`` as ``seq(a, b)``. Only powers and signs take precedence."""
    if Token("name", "lambda") in tokens:
        return tokens
    segments: list[list[Token]] = [[]]
    for token in tokens:
        is_infix = is_operator(token, {*_LOW_PRECEDENCE, *_INFIX_TEMPLATES})
        is_binary = is_infix and _ends_with_operand(segments[-1])
        if is_binary or _is_keyword(token) or is_operator(token, {"!", "~"}):
            segments += [token], []
        else:
            segments[-1].append(token)
    rewritten_tokens: list[Token] = []
    for segment in segments:
        (start, *ends), _ = split_tokens(tuple(segment), {":"})
        for end in ends:
            arguments = (*start, Token("operator", ","), *end)
            start = Token("python", "seq"), Token("group", "(", arguments)
        rewritten_tokens += start
    return tuple(rewritten_tokens)


def _group_negations(tokens: Tokens) -> Tokens:
    """Parenthesize the ``!b`` in ``x * !b``. As in R, it extends to the next & or |."""
    for start, (previous, token) in enumerate(itertools.pairwise(tokens), 1):
        is_first_negation = is_operator(token, {"!"}) and previous != token
        if is_first_negation and not _delimits_condition(previous):
            end = start + 1
            while end < len(tokens) and not _delimits_condition(tokens[end]):
                end += 1
            negation = Token("group", "(", tokens[start:end])
            return *tokens[:start], negation, *_group_negations(tokens[end:])
    return tokens


def _delimits_condition(token: Token) -> bool:
    is_separator = is_operator(token, {"&", "|", ",", "="})
    return is_separator or (_is_keyword(token) and token.text != "in")


def _rewrite_fillna(source: str) -> str:
    """Rewrite the ``x.mean()`` in ``x.fillna(x.mean())`` as a stateful transform."""
    if ".fillna" not in source:
        return source
    tree = ast.parse(source, mode="eval")
    for node in ast.walk(tree):
        match node:
            case ast.Call(
                ast.Attribute(_, "fillna"),
                [ast.Call(ast.Attribute(column, name), [], []) as statistic],
            ) if name in ("mean", "median", "min", "max"):
                statistic.func, statistic.args = ast.Name(name), [column]
                statistic.keywords = [ast.keyword("na_rm", ast.Constant(True))]
                source = ast.unparse(tree)
    return source


def _check_logic_precedence(tokens: Tokens) -> None:
    """Reject ``a > 1 & b``, since R and Python give & different precedence."""
    for token in tokens:
        if token.children:
            for argument in split_tokens(token.children, {",", "="})[0]:
                _check_logic_precedence(argument)
    (first_operand, *other_operands), operators = split_tokens(tokens, {"&", "|"})
    if operators and any(is_operator(token, _COMPARISONS) for token in tokens):
        corrected_text = f"({render_tokens(first_operand)})"
        for operator, operand in zip(operators, other_operands, strict=True):
            corrected_text += f" {operator} ({render_tokens(operand)})"
        raise FormulaError(
            f"R and Python group {render_tokens(tokens)!r} differently. Write "
            f"{corrected_text}."
        )
