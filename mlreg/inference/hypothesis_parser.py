"""Parsing of linear hypotheses Rβ = q, and of nonlinear functions of the parameters.

`ParameterNames` tokenises a text, and `_ArithmeticParser` builds its syntax tree.
`parse_hypothesis` evaluates the tree to rows of R, and `parse_expression` to a value.
"""

import math
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, pairwise
from typing import Literal, NamedTuple, Self
from unicodedata import normalize

import numpy as np
import pandas as pd
import scipy

from mlreg._typing import Floats
from mlreg.errors import FormulaError, format_values, suggest_names

_LEXEME = re.compile(r"[\w.]+|\*\*|\S")
_NUMBER = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w.])", re.ASCII)
_DECIMAL_COMMA = re.compile(r",\d")
_SYMBOL = re.compile(r"\*\*|[=<>!]=|\S")
_WORD = re.compile(r"[\w.]+")
_NON_SPACE = re.compile(r"\S")
#: A name that is followed by this pattern is the prefix of a longer name.
_NAME_CONTINUATION = re.compile(r"\s*[(\[:]")
_OPERATORS = frozenset(["+", "-", "*", "/", "**", "=", ",", ";"])
_SYMBOL_ALIASES = frozendict({"^": "**", "'": '"', "−": "-", "==": "="})

_BINARY_OPERATIONS = frozendict(
    {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "**": np.power}
)
_FUNCTIONS: frozendict[str, Callable[[float], float]] = frozendict(
    exp=np.exp,
    expm1=np.expm1,
    log=np.log,
    log1p=np.log1p,
    log2=np.log2,
    log10=np.log10,
    sqrt=np.sqrt,
    abs=np.abs,
    tanh=np.tanh,
    # The lambdas defer the import of scipy.special to the first call.
    plogis=lambda x: scipy.special.expit(x),
    qlogis=lambda x: scipy.special.logit(x),
    pnorm=lambda x: scipy.special.ndtr(x),
    qnorm=lambda x: scipy.special.ndtri(x),
)
#: The functions that a hypothesis may apply to constants, as in ``"x = log(2)"``.
_HYPOTHESIS_FUNCTIONS = ("exp", "log", "sqrt")
_MAX_HYPOTHESIS_DEPTH = 50
_MAX_EXPRESSION_DEPTH = 201
#: The relative tolerance below which a row of R is a combination of other rows.
_RANK_TOLERANCE = 1e-12

#: The indices of each term's parameters, by the term's name.
type TermIndices = Mapping[str, Sequence[int]]


class HypothesisToken(NamedTuple):
    """A token. For a name, `indices` are those of its parameter or term."""

    kind: Literal["name", "number", "function", "symbol"]
    text: str
    indices: tuple[int, ...] = ()


class _FunctionCall(NamedTuple):
    function: Callable[[float], float]
    argument: _SyntaxTree


class _OperatorChain(NamedTuple):
    """Operators applied from left to right, so that a long sum needs no recursion."""

    first_operand: _SyntaxTree
    operations: list[tuple[str, _SyntaxTree]]


type _SyntaxTree = HypothesisToken | _FunctionCall | _OperatorChain

_END_OF_TEXT = HypothesisToken("symbol", "")
_ZERO = HypothesisToken("number", "0")


def format_label(label: Hashable) -> str:
    """Return a parameter's label as text. The pair (level, name) is ``level:name``."""
    return ":".join(map(str, label)) if isinstance(label, tuple) else str(label)


@dataclass(slots=True)
class _TrieNode:
    children: dict[str, _TrieNode] = field(default_factory=dict)
    tokens: list[HypothesisToken] = field(default_factory=list)


class ParameterNames:
    """The names of parameters and terms, in a trie of lexemes that ignores spacing."""

    def __init__(
        self, labels: Collection[Hashable], terms: TermIndices | None = None
    ) -> None:
        self._root = _TrieNode()
        self._names: dict[str, None] = {}
        for index, label in enumerate(labels):
            token = HypothesisToken("name", format_label(label), (index,))
            self._insert_name(token.text, token)
            if isinstance(label, tuple):
                self._insert_name(repr(label), token)
        for term, indices in (terms or {}).items():
            if term not in self._names and len(indices):
                token = HypothesisToken("name", term, tuple(map(int, indices)))
                self._insert_name(term, token)

    def resolve_name(self, name: Hashable) -> HypothesisToken:
        """Return the token of the parameter or term that matches all of `name`."""
        text = normalize("NFC", format_label(name))
        for token, end in self._match_names(text, 0):
            if not text[end:].strip(" `"):
                return token
        raise self._create_unknown_name_error(text)

    def tokenize_text(
        self, text: str, functions: Collection[str]
    ) -> list[HypothesisToken]:
        """Split `text` into names, numbers, symbols and the names in `functions`."""
        text, tokens, end = normalize("NFC", text), [], 0
        while match := _NON_SPACE.search(text, end):
            token, end = self._read_token(text, match.start(), functions)
            tokens.append(token)
        return tokens

    def _insert_name(self, spelling: str, token: HypothesisToken) -> None:
        node, has_literal_backtick = self._root, spelling.count("`") % 2
        for lexeme in _LEXEME.findall(normalize("NFC", spelling)):
            lexeme = _SYMBOL_ALIASES.get(lexeme, lexeme)
            if lexeme != "`" or has_literal_backtick:
                node = node.children.setdefault(lexeme, _TrieNode())
        if token not in node.tokens:
            node.tokens.append(token)
            self._names[token.text] = None

    def _read_token(
        self, text: str, start: int, functions: Collection[str]
    ) -> tuple[HypothesisToken, int]:
        """Return the token at offset `start`, and its end offset."""
        if number_match := _NUMBER.match(text, start):
            if not math.isfinite(float(number_match[0])):
                raise FormulaError(f"The number {number_match[0][:20]} is too large.")
            if _DECIMAL_COMMA.match(text, number_match.end()):
                raise FormulaError(
                    f"{text!r} has a comma between digits. Write numbers like 1234.5, "
                    "and put a space after a separating comma."
                )
            if not _NAME_CONTINUATION.match(text, number_match.end()):
                return HypothesisToken("number", number_match[0]), number_match.end()
        if name_match := self._match_longest_name(text, start):
            return name_match
        if text[start] == "`":
            if (end := text.find("`", start + 1)) < 0:
                raise FormulaError(f"A backtick is not closed in {text!r}.")
            raise self._create_unknown_name_error(text[start + 1 : end])
        if word_match := _WORD.match(text, start):
            if (
                word_match[0] in functions
                and _peek_lexeme(text, word_match.end()) == "("
            ):
                return HypothesisToken("function", word_match[0]), word_match.end()
            raise self._create_unknown_name_error(_extract_operand(text, start))
        symbol_match = _SYMBOL.match(text, start)
        assert symbol_match is not None
        return HypothesisToken(
            "symbol", _SYMBOL_ALIASES.get(symbol_match[0], symbol_match[0])
        ), symbol_match.end()

    def _match_longest_name(
        self, text: str, start: int
    ) -> tuple[HypothesisToken, int] | None:
        matches = [
            (token, end)
            for token, end in self._match_names(text, start)
            if not _NAME_CONTINUATION.match(text, end)
        ]
        for token, end in matches[:-1]:
            if _peek_lexeme(text, end) in _OPERATORS:
                raise FormulaError(
                    f"{text!r} is ambiguous, since both {token.text!r} and "
                    f"{matches[-1][0].text!r} are names. Put each name in backticks."
                )
        return matches[-1] if matches else None

    def _match_names(
        self, text: str, start: int
    ) -> Iterator[tuple[HypothesisToken, int]]:
        """Yield each name at `start` that ends outside backticks, with its end."""
        node, is_quoted, is_after_quote = self._root, False, False
        for match in _LEXEME.finditer(text, start):
            lexeme = _SYMBOL_ALIASES.get(match[0], match[0])
            if lexeme in node.children:
                if is_after_quote and lexeme in _OPERATORS:
                    return
                node, is_after_quote = node.children[lexeme], False
            elif lexeme == "`":
                is_quoted, is_after_quote = not is_quoted, is_quoted
            else:
                return
            if node.tokens and not is_quoted:
                yield _select_token(node.tokens, text[start : match.end()]), match.end()

    def _create_unknown_name_error(self, name: str) -> FormulaError:
        hint = suggest_names(name, self._names)
        if re.fullmatch(r"\d+\.?\d*(\w+|\(.*\))", name):
            hint += " To multiply, write * after the number."
        elif re.fullmatch(r"(exp|log|sqrt|abs)\s*\(.*", name):
            hint += " A nonlinear function of the coefficients requires delta_method."
        hint = hint or f" The names are {format_values(self._names, 12)}."
        return FormulaError(f"There is no coefficient or term {name!r}.{hint}")


def _peek_lexeme(text: str, start: int) -> str | None:
    match = _LEXEME.search(text, start)
    return match[0] if match else None


def _select_token(tokens: list[HypothesisToken], spelling: str) -> HypothesisToken:
    """Select among `tokens`, whose names differ only in spacing, by exact spelling."""
    if len(tokens) == 1:
        return tokens[0]
    unquoted_name = spelling.replace("`", "")
    matches = [
        token for token in tokens if token.text.replace("`", "") == unquoted_name
    ]
    if len(matches) != 1:
        raise FormulaError(
            f"{spelling!r} could be any of {format_values(t.text for t in tokens)}. "
            "Use the exact name, or state the hypothesis as a matrix."
        )
    return matches[0]


def _extract_operand(text: str, start: int) -> str:
    """Return the text from `start` to the next operator outside brackets."""
    depth = 0
    for match in _LEXEME.finditer(text, start):
        lexeme = _SYMBOL_ALIASES.get(match[0], match[0])
        depth += (lexeme in ("(", "[")) - (lexeme in (")", "]"))
        if depth < 0 or (not depth and lexeme in _OPERATORS):
            return text[start : match.start()].strip()
    return text[start:].strip()


class _ArithmeticParser:
    """A recursive-descent parser with Python's operator precedence.

    sum     = product {("+" | "-") product}
    product = factor {("*" | "/") factor}
    factor  = ("+" | "-") factor | atom ["**" factor]
    atom    = name | number | [function] "(" sum ")"
    """

    def __init__(
        self, tokens: list[HypothesisToken], text: str, max_depth: int
    ) -> None:
        self._tokens = [_END_OF_TEXT, *reversed(tokens)]
        self._text, self._max_depth = text, max_depth

    def parse_tree(self) -> _SyntaxTree:
        tree = self._parse_sum(1)
        if self._tokens[-1] is not _END_OF_TEXT:
            raise self._create_syntax_error("an operator")
        return tree

    def _accept_symbol(self, *symbols: str) -> str | None:
        is_match = (
            self._tokens[-1].kind == "symbol" and self._tokens[-1].text in symbols
        )
        return self._tokens.pop().text if is_match else None

    def _parse_sum(self, depth: int) -> _SyntaxTree:
        operand, operations = self._parse_product(depth), []
        while operator := self._accept_symbol("+", "-"):
            operations.append((operator, self._parse_product(depth)))
        return _OperatorChain(operand, operations) if operations else operand

    def _parse_product(self, depth: int) -> _SyntaxTree:
        operand, operations = self._parse_factor(depth), []
        while operator := self._accept_symbol("*", "/"):
            operations.append((operator, self._parse_factor(depth)))
        return _OperatorChain(operand, operations) if operations else operand

    def _parse_factor(self, depth: int) -> _SyntaxTree:
        if depth > self._max_depth:
            raise FormulaError(
                f"The hypothesis has a nesting depth above {self._max_depth}."
            )
        if sign := self._accept_symbol("+", "-"):
            factor = self._parse_factor(depth + 1)
            return factor if sign == "+" else _FunctionCall(np.negative, factor)
        atom = self._parse_atom(depth)
        if self._accept_symbol("**"):
            return _OperatorChain(atom, [("**", self._parse_factor(depth + 1))])
        return atom

    def _parse_atom(self, depth: int) -> _SyntaxTree:
        if self._tokens[-1].kind in ("name", "number"):
            return self._tokens.pop()
        function_token = (
            self._tokens.pop() if self._tokens[-1].kind == "function" else None
        )
        if not self._accept_symbol("("):
            raise self._create_syntax_error(
                "'('" if function_token else "a name or a number"
            )
        tree = self._parse_sum(depth + 1)
        if not self._accept_symbol(")"):
            raise self._create_syntax_error("')'")
        return (
            _FunctionCall(_FUNCTIONS[function_token.text], tree)
            if function_token
            else tree
        )

    def _create_syntax_error(self, expected: str) -> FormulaError:
        token = self._tokens[-1]
        if token.kind == "symbol" and token.text in ("<", ">", "<=", ">=", "!="):
            return FormulaError(
                f"A hypothesis is an equation, but {self._text!r} has {token.text!r}. "
                "Write = instead: the tests are two-sided."
            )
        actual = "nothing" if token is _END_OF_TEXT else repr(token.text)
        return FormulaError(
            f"The hypothesis {self._text!r} has {actual} where {expected} is expected. "
            'Use the form "x1 = 0, x2 = 2*x3".'
        )


def parse_expression(
    text: str, labels: Sequence[Hashable]
) -> Callable[[Floats], float]:
    """Return the function of the parameters that `text` defines, without `eval`."""
    tokens = ParameterNames(labels).tokenize_text(text, _FUNCTIONS)
    if not any(token.kind == "name" for token in tokens):
        raise FormulaError(f"The expression {text!r} involves no coefficient.")
    try:
        tree = _ArithmeticParser(tokens, text, _MAX_EXPRESSION_DEPTH).parse_tree()
    except FormulaError, RecursionError:
        raise FormulaError(
            f"The expression {text[:200]!r} can't be parsed. It may contain "
            "coefficients, numbers, + - * / ^, parentheses, and "
            f"{format_values(_FUNCTIONS, 20)}."
        ) from None
    return partial(_evaluate_tree, tree)


def _evaluate_tree(tree: _SyntaxTree, params: Floats) -> float:
    if isinstance(tree, HypothesisToken):
        return params[tree.indices[0]] if tree.kind == "name" else float(tree.text)
    if isinstance(tree, _FunctionCall):
        return tree.function(_evaluate_tree(tree.argument, params))
    value = _evaluate_tree(tree.first_operand, params)
    for operator, operand in tree.operations:
        value = _BINARY_OPERATIONS[operator](value, _evaluate_tree(operand, params))
    return value


@dataclass(frozen=True)
class _EquationParser:
    """A parser of equations into affine forms ``form[:-1] @ params + form[-1]``."""

    text: str
    parameter_count: int

    def parse_equation(
        self, tokens: list[HypothesisToken]
    ) -> Iterator[tuple[Floats, bool]]:
        """Yield each affine form constrained to zero, and whether it is a term's.

        If ``a = b = c`` ends in a constant, each side is compared with that constant.
        """
        sides = _split_tokens(tokens, ("=",))
        if len(sides) == 1:
            sides.append([_ZERO])
        term_sides = [
            side for side in sides if len(side) == 1 and len(side[0].indices) > 1
        ]
        forms = [self._parse_form(side) for side in sides if side not in term_sides]
        ends_in_constant = bool(forms) and not forms[-1][:-1].any()
        if term_sides and (not ends_in_constant or forms[-1][-1]):
            raise _create_term_error(term_sides[0][0])
        for (term,) in term_sides:
            yield from ((self._create_form(index), True) for index in term.indices)
        for left, right in pairwise(forms):
            yield left - (forms[-1] if ends_in_constant else right), False

    def _parse_form(self, tokens: list[HypothesisToken]) -> Floats:
        parser = _ArithmeticParser(tokens, self.text, _MAX_HYPOTHESIS_DEPTH)
        return self._evaluate_form(parser.parse_tree())

    def _evaluate_form(self, tree: _SyntaxTree) -> Floats:
        if isinstance(tree, HypothesisToken):
            if len(tree.indices) > 1:
                raise _create_term_error(tree)
            if tree.kind == "name":
                return self._create_form(tree.indices[0])
            return self._create_form(-1) * float(tree.text)
        if isinstance(tree, _FunctionCall):
            form = self._evaluate_form(tree.argument)
            if tree.function is np.negative:
                return -form
            form[-1] = tree.function(self._get_constant(form))
            return form
        form = self._evaluate_form(tree.first_operand)
        for operator, operand in tree.operations:
            right_form = self._evaluate_form(operand)
            if operator in ("+", "-"):
                form = _BINARY_OPERATIONS[operator](form, right_form)
            elif operator == "**":
                form[-1] = self._get_constant(form) ** self._get_constant(right_form)
            elif operator == "*" and not form[:-1].any():
                form = right_form * form[-1]
            else:
                form = _BINARY_OPERATIONS[operator](
                    form, self._get_constant(right_form)
                )
        return form

    def _create_form(self, index: int) -> Floats:
        form = np.zeros(self.parameter_count + 1)
        form[index] = 1
        return form

    def _get_constant(self, form: Floats) -> np.float64:
        if np.nan_to_num(form[:-1]).any():
            raise FormulaError(
                f"The hypothesis {self.text!r} is not linear in the coefficients. "
                "Use delta_method for a nonlinear function, and a:b for an interaction."
            )
        return form[-1]


def _split_tokens(
    tokens: list[HypothesisToken], separators: tuple[str, ...]
) -> list[list[HypothesisToken]]:
    token_groups: list[list[HypothesisToken]] = [[]]
    for token in tokens:
        if token.kind == "symbol" and token.text in separators:
            token_groups.append([])
        else:
            token_groups[-1].append(token)
    return token_groups


def _create_term_error(term: HypothesisToken) -> FormulaError:
    return FormulaError(
        f"The term {term.text!r} has {len(term.indices)} coefficients. Its name alone "
        "tests that all are zero; for any other hypothesis, name each coefficient."
    )


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """The restrictions ``matrix @ params == values``."""

    matrix: Floats
    values: Floats
    labels: tuple[str, ...]  #: Each row as text: ``"x2 - 2*x3 = 0"``.
    #: The rows that set a term's parameters to zero because the term was named.
    term_rows: tuple[int, ...] = ()

    @property
    def combinations(self) -> tuple[str, ...]:
        """The left-hand side of each label: ``"x2 - 2*x3"``."""
        return tuple(label.rpartition(" = ")[0] for label in self.labels)

    def drop_redundant_rows(self) -> Self:
        """Select independent rows by pivoted QR. Raise an error if rows conflict."""
        matrix = self.matrix[:, self.matrix.any(axis=0)]
        if (np.count_nonzero(matrix, axis=0) == 1).all():
            return self
        row_scales = np.abs(matrix).max(axis=1)
        matrix, values = matrix / row_scales[:, None], self.values / row_scales
        matrix = matrix / np.abs(matrix).max(axis=0)
        r_factor, permutation = scipy.linalg.qr(matrix.T, mode="r", pivoting=True)
        pivots = np.abs(r_factor.diagonal())
        rows = np.sort(permutation[: (pivots > _RANK_TOLERANCE * pivots[0]).sum()])
        if len(rows) == len(matrix):
            return self
        weights = np.linalg.lstsq(matrix[rows].T, matrix.T)[0].T
        weights[np.abs(weights) < _RANK_TOLERANCE] = 0
        tolerances = 1e-9 * (np.abs(weights) @ np.abs(values[rows]) + np.abs(values))
        for row in np.flatnonzero(np.abs(weights @ values[rows] - values) > tolerances):
            conflicting_rows = sorted([row, *rows[weights[row] != 0]])
            equations = format_values(self.labels[i] for i in conflicting_rows)
            raise FormulaError(f"The hypothesis contradicts itself: {equations}.")
        labels = tuple(self.labels[i] for i in rows)
        term_rows = tuple(np.flatnonzero(np.isin(rows, self.term_rows)).tolist())
        return type(self)(self.matrix[rows], self.values[rows], labels, term_rows)


def parse_hypothesis(
    hypothesis: object,
    labels: Sequence[Hashable],
    terms: TermIndices | None = None,
    coefficient_count: int | None = None,
) -> Hypothesis:
    """Parse equations such as ``"x1 = 0, x2 = 2*x3"``, a matrix R, or a tuple (R, q).

    A DataFrame, Series or dict is aligned with `labels`. An unlabelled matrix has a
    column for each parameter, or for the first `coefficient_count`.
    """
    labels, term_rows = list(labels), tuple[int, ...]()
    texts = [hypothesis] if isinstance(hypothesis, str) else hypothesis
    if isinstance(texts, list | tuple) and all(isinstance(t, str) for t in texts):
        matrix, values, term_rows = _parse_equations(", ".join(texts), labels, terms)
    else:
        matrix, values = _parse_arrays(hypothesis, labels, coefficient_count)
    if not len(matrix):
        raise FormulaError('The hypothesis is empty. Use the form "x1 = 0, x2 = x3".')
    if not (np.isfinite(matrix).all() and np.isfinite(values).all()):
        raise FormulaError("The hypothesis has a number that is missing or infinite.")
    for row in np.flatnonzero(~matrix.any(axis=1)):
        raise FormulaError(
            f"Restriction {row + 1} of the hypothesis involves no coefficient."
        )
    if (np.abs(values) / 1e150 > np.abs(matrix).max(axis=1)).any():
        raise FormulaError("The hypothesis sets a coefficient to more than 1e150.")
    names = [f"`{x}`" if _NUMBER.fullmatch(x) else x for x in map(format_label, labels)]
    equations = map(partial(_format_equation, names), matrix, values, strict=True)
    return Hypothesis(matrix, values, tuple(equations), term_rows)


def _parse_equations(
    text: str, labels: list[Hashable], terms: TermIndices | None
) -> tuple[Floats, Floats, tuple[int, ...]]:
    tokens = ParameterNames(labels, terms).tokenize_text(text, _HYPOTHESIS_FUNCTIONS)
    parser = _EquationParser(text, len(labels))
    equations = filter(None, _split_tokens(tokens, (",", ";")))
    with np.errstate(all="ignore"):
        rows = list(chain.from_iterable(map(parser.parse_equation, equations)))
    forms = np.reshape([form for form, _ in rows], (-1, len(labels) + 1))
    term_rows = tuple(i for i, (_, is_term_row) in enumerate(rows) if is_term_row)
    return forms[:, :-1], 0 - forms[:, -1], term_rows


def _parse_arrays(
    hypothesis: object, labels: list[Hashable], coefficient_count: int | None
) -> tuple[Floats, Floats]:
    r_input, q_input = hypothesis, 0.0
    if isinstance(r_input, tuple) and len(r_input) == 2 and not np.isscalar(r_input[0]):
        r_input, q_input = r_input
    if isinstance(r_input, dict | pd.Series):
        r_input = pd.Series(r_input).to_frame().T
    elif isinstance(r_input, pd.DataFrame) and isinstance(q_input, pd.Series):
        q_input = q_input.reindex(r_input.index)
    rows = np.atleast_2d(_convert_to_floats(r_input))
    values = _convert_to_floats(q_input)
    if rows.ndim != 2:
        raise FormulaError(f"R must be a matrix, but it has {rows.ndim} dimensions.")
    if values.ndim and values.size != len(rows):
        raise FormulaError(f"R has {len(rows)} rows, but q has {values.size} values.")
    column_indices = list(range(rows.shape[1]))
    if isinstance(r_input, pd.DataFrame) and not isinstance(
        r_input.columns, pd.RangeIndex
    ):
        names = ParameterNames(labels)
        column_indices = [
            names.resolve_name(name).indices[0] for name in r_input.columns
        ]
        if len(set(column_indices)) < len(column_indices):
            raise FormulaError("R has two columns for one coefficient.")
    elif len(column_indices) not in (len(labels), coefficient_count):
        expected_labels = labels[:coefficient_count]
        raise FormulaError(
            f"R has {len(column_indices)} columns, but it requires "
            f"{len(expected_labels)}: one for each of "
            f"{format_values(map(format_label, expected_labels))}."
        )
    matrix = np.zeros((len(rows), len(labels)))
    matrix[:, column_indices] = rows
    return matrix, np.zeros(len(rows)) + values.ravel()


def _convert_to_floats(values: object) -> Floats:
    try:
        return np.array(values, dtype=float)
    except TypeError, ValueError:
        raise FormulaError(
            'A hypothesis is a string such as "x1 = 0, x2 = 2*x3", a matrix R of '
            f"numbers or a tuple (R, q). This {type(values).__name__} is none of them."
        ) from None


def _format_equation(names: list[str], row: Floats, value: float) -> str:
    text = ""
    for j in np.flatnonzero(row):
        multiplier = "" if abs(row[j]) == 1 else f"{abs(row[j]):.10g}*"
        signs = (" + ", " - ") if text else ("", "-")
        text += signs[int(row[j] < 0)] + multiplier + names[j]
    return f"{text} = {value:.10g}"
