"""The expansion of a formula into terms, and R's ``update``.

patsy expands the operators, with a placeholder for each operand.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import patsy

from mlreg.errors import FormulaError, suggest_names
from mlreg.formula.tokenizer import (
    Token,
    Tokens,
    canonicalize_tokens,
    compute_token_key,
    is_call,
    is_operator,
    render_tokens,
    split_tokens,
    tokenize,
)
from mlreg.limits import MAX_COEFFICIENTS, MAX_FACTORS

_DOT = Token("operator", ".")
_MAX_EXPONENT_DIGITS = 8


@dataclass(frozen=True)
class Atom:
    """An operand of the formula operators. Equality ignores spacing and quoting."""

    key: tuple
    tokens: Tokens = field(compare=False)

    @property
    def text(self) -> str:
        """The operand in formula syntax."""
        return render_tokens(self.tokens)

    @property
    def name(self) -> str:
        """Its label in tables, where a bare column name has no backticks."""
        first_token, *other_tokens = self.tokens
        if other_tokens or first_token.kind not in ("name", "quoted"):
            return self.text
        return "Q('Intercept')" if first_token.text == "Intercept" else first_token.text


@dataclass(frozen=True)
class RightHandSide:
    """An expanded right-hand side."""

    intercept: bool
    #: The terms: main effects, then two-way interactions, and so on.
    terms: tuple[tuple[Atom, ...], ...]
    offsets: tuple[Atom, ...]
    #: The atoms that occur in the text but in no term.
    removed: tuple[Atom, ...] = ()

    @property
    def text(self) -> str:
        """The sum of its terms and offsets, in formula syntax."""
        terms = [*map(format_term, self.terms), *(atom.text for atom in self.offsets)]
        return " + ".join(terms if self.intercept else ["0", *terms]) or "1"


def format_term(atoms: Iterable[Atom]) -> str:
    """Return the interaction of `atoms` in formula syntax; "1" for the intercept."""
    return ":".join(atom.text for atom in atoms) or "1"


def split_formula(text: str) -> tuple[Tokens, Tokens]:
    """Return the tokens of the left-hand and right-hand sides."""
    sides, _ = split_tokens(tokenize(text), {"~"})
    if len(sides) != 2 or not sides[1]:
        raise FormulaError(
            "A formula must have one '~' followed by terms, like 'y ~ x' or 'y ~ 1', "
            f"but the formula is {text[:200]!r}."
        )
    return sides[0], sides[1]


def expand_terms(tokens: Tokens, dot_tokens: Tokens) -> RightHandSide:
    """Expand a right-hand side, substituting `dot_tokens` for ``.``."""
    parser = _OperatorParser(dot_tokens)
    try:
        model = patsy.ModelDesc.from_formula(parser.parse_sum(tokens).text)
    except patsy.PatsyError as error:
        raise FormulaError(f"The formula can't be parsed: {error.message}.") from None
    except RecursionError:
        raise FormulaError("The formula chains too many operators.") from None
    atoms = {placeholder: atom for atom, placeholder in parser.placeholders.items()}
    terms = [tuple(atoms[f.name()] for f in t.factors) for t in model.rhs_termlist]
    offsets = {atom for atom in atoms.values() if is_call(atom.tokens, "offset")}
    for term in terms:
        if len(term) > MAX_FACTORS:
            raise _create_factor_limit_error(format_term(term))
        if len(term) > 1 and offsets.intersection(term):
            raise FormulaError(
                "An offset can't be part of an interaction. Add it with +. "
                f"The term is {format_term(term)!r}."
            )
    retained_atoms = {atom for term in terms for atom in term}
    for atom in offsets - retained_atoms:
        if parser.atom_counts[atom] == 1:  # R would add it, and patsy would ignore it.
            raise FormulaError(
                f"{atom.text} is removed, but is not in the model. To subtract an "
                "offset, negate its argument, as in + offset(-x)."
            )
    return RightHandSide(
        () in terms,
        tuple(sorted((t for t in terms if t and t[0] not in offsets), key=len)),
        tuple(t[0] for t in terms if t and t[0] in offsets),
        tuple(atom for atom in atoms.values() if atom not in retained_atoms),
    )


class _Subformula(NamedTuple):
    """Formula text for patsy, with an upper bound on the number of its terms."""

    text: str
    term_count: int = 1
    #: Whether it contains 0 or 1, whose meaning parentheses would change.
    has_constant: bool = False


class _OperatorParser:
    """A recursive-descent parser that checks the limits before patsy expands terms."""

    def __init__(self, dot_tokens: Tokens) -> None:
        self.dot_tokens = dot_tokens
        self.placeholders: dict[Atom, str] = {}
        self.atom_counts: Counter[Atom] = Counter()

    def parse_sum(self, tokens: Tokens) -> _Subformula:
        operands, operators = split_tokens(tokens, {"+", "-"})
        # Consecutive operands with the same sign are grouped, except for constants.
        groups: list[tuple[str, list[_Subformula]]] = []
        sign, term_count = "", 0
        for operator, operand in zip(["", *operators], operands, strict=True):
            sign += operator
            if not operand:
                continue
            if len(sign) > 1:
                raise FormulaError(f"Write one sign, not {sign!r}, before a term.")
            summand = self.parse_product(operand)
            group_sign, group = groups[-1] if groups else ("", [])
            can_extend = group and not (summand.has_constant or group[-1].has_constant)
            if can_extend and sign == (group_sign or "+"):
                group.append(summand)
            else:
                groups.append((sign, [summand]))
            sign, term_count = "", term_count + summand.term_count * (sign != "-")
            _check_term_count(term_count, tokens)
        if sign or not groups:
            context = render_tokens(tokens)[-60:]
            raise FormulaError(f"A term is missing at the end of {context!r}.")
        text = " ".join(sign + _format_balanced_sum(group) for sign, group in groups)
        has_constant = any(group[0].has_constant for _, group in groups)
        return _Subformula(text, term_count, has_constant)

    def parse_product(self, tokens: Tokens) -> _Subformula:
        operands, operators = split_tokens(tokens, {"*", "/"})
        left, *other_factors = factors = list(map(self.parse_interaction, operands))
        _check_not_self_product(factors, tokens)
        for operator, right in zip(operators, other_factors, strict=True):
            term_count = left.term_count + right.term_count
            if operator == "*":
                term_count += left.term_count * right.term_count
            _check_term_count(term_count, tokens)
            left = _Subformula(left.text + operator + right.text, term_count)
        return left

    def parse_interaction(self, tokens: Tokens) -> _Subformula:
        operands, operators = split_tokens(tokens, {":", "%in%"})
        factors = list(map(self.parse_power, operands))
        if not operators:
            return factors[0]
        _check_not_self_product(factors, tokens)
        for operator, right in zip(operators, factors[1:], strict=True):
            if operator == "%in%" and right.term_count > 1:
                raise FormulaError(
                    f"In {render_tokens(tokens)!r}, %in% must be followed by one term."
                )
        term_count = math.prod(factor.term_count for factor in factors)
        _check_term_count(term_count, tokens)
        return _Subformula(":".join(factor.text for factor in factors), term_count)

    def parse_power(self, tokens: Tokens) -> _Subformula:
        (base_tokens, *exponents), _ = split_tokens(tokens, {"**"})
        base = self.parse_operand(base_tokens)
        if not exponents:
            return base
        text, exponent = render_tokens(tokens), render_tokens(exponents[0])
        is_integer = exponent.isdecimal() and len(exponent) <= _MAX_EXPONENT_DIGITS
        is_single_term = base.term_count == 1 and base_tokens != (_DOT,)
        if len(exponents) > 1 or not is_integer or is_single_term:
            raise FormulaError(
                f"In a formula, a power crosses terms, so {text!r} would not be "
                f"arithmetic. Write I({text.replace(' ** ', '**')})."
            )
        order = min(int(exponent), base.term_count)
        if order > MAX_FACTORS:
            raise _create_factor_limit_error(text)
        term_count = sum(math.comb(base.term_count, k + 1) for k in range(order))
        _check_term_count(term_count, tokens)
        return _Subformula(f"{base.text}**{order}", term_count)

    def parse_operand(self, tokens: Tokens) -> _Subformula:
        if not tokens:
            raise FormulaError("An operator in the formula lacks an operand.")
        if tokens == (_DOT,):
            if not self.dot_tokens:
                raise FormulaError("'.' matches no columns: all are already in use.")
            tokens = (Token("group", "(", self.dot_tokens),)
        kind, text, children = tokens[0]
        if len(tokens) == 1 and (kind, text) == ("group", "("):
            inner = self.parse_sum(children)
            is_placeholder = inner.text.isidentifier()
            return inner if is_placeholder else inner._replace(text=f"({inner.text})")
        if len(tokens) == 1 and kind == "number":
            if text not in ("0", "1"):
                raise FormulaError(
                    f"The number {text} can't be a term. Put arithmetic inside I(), as "
                    f"in I(x / {text}), or the name of a column in backticks."
                )
            return _Subformula(text, 0, has_constant=True)
        if any(is_operator(token, {"|", "~"}) for token in tokens):
            raise FormulaError(
                f"{render_tokens(tokens)!r} is not a term: mlreg has no random effects "
                "or multi-part formulas. Matched sets and small groups require a "
                "conditional logit or a mixed model (R's clogit or glmer), since a "
                "dummy for each group biases a binary model. In a linear or Poisson "
                "model, + C(g) gives fixed effects. For a logical or, write I(a | b)."
            )
        atom = Atom(compute_token_key(canonicalize_tokens(tokens)), tokens)
        self.atom_counts[atom] += 1
        placeholder = self.placeholders.setdefault(atom, f"f{len(self.placeholders)}")
        return _Subformula(placeholder)


def _format_balanced_sum(summands: list[_Subformula]) -> str:
    """Parenthesize a sum as a balanced tree, since patsy recurses once per level."""
    if len(summands) == 1:
        return summands[0].text
    left, right = summands[: len(summands) // 2], summands[len(summands) // 2 :]
    return f"({_format_balanced_sum(left)}+{_format_balanced_sum(right)})"


def _check_not_self_product(factors: list[_Subformula], tokens: Tokens) -> None:
    if len(factors) > 1 and len(set(factors)) == 1 and factors[0].term_count == 1:
        text = render_tokens(tokens)[:200]
        raise FormulaError(
            f"A term crossed with itself is unchanged, so {text!r} is not a power. Put "
            "arithmetic inside I(), as in I(x**2)."
        )


def _check_term_count(term_count: int, tokens: Tokens) -> None:
    if term_count > MAX_COEFFICIENTS:
        text = render_tokens(tokens[:20])[:80]
        raise FormulaError(
            f"{text!r} expands to more than {MAX_COEFFICIENTS:,} terms, the limit on "
            "coefficients. Use fewer terms or interactions."
        )


def _create_factor_limit_error(text: str) -> FormulaError:
    return FormulaError(
        f"{text[:200]!r} has more than {MAX_FACTORS} factors in one term, which is the "
        "limit. Use interactions of a lower order."
    )


def update_formula(old_formula: str, new_formula: str) -> str:
    """Expand `new_formula`, as R's ``update`` does.

    Each ``.`` denotes the same side of `old_formula`, which must not contain ``.``.
    """
    old_left, old_right = split_formula(old_formula)
    left, right = split_formula(new_formula)
    old_side = expand_terms(old_right, ())
    if _has_dot(right):
        # The intercept is prepended, since a 0 in parentheses would have no effect.
        prefix = RightHandSide(old_side.intercept, (), old_side.offsets)
        right = (*tokenize(prefix.text + "+"), *right)
    dot_side = RightHandSide(
        old_side.intercept or bool(old_side.terms), old_side.terms, ()
    )
    new_side = expand_terms(right, tokenize(dot_side.text))
    old_atoms = {atom for term in old_side.terms for atom in term} | {*old_side.offsets}
    for atom in new_side.removed:
        if atom not in old_atoms:
            raise FormulaError(
                f"{atom.text!r} can't be removed, since it is not in the model."
                + suggest_names(atom.text, (other.text for other in old_atoms))
            )
    response = old_left if left in ((), (_DOT,)) else _substitute_dot(left, old_left)
    return f"{render_tokens(response)} ~ {new_side.text}".strip()


def replace_terms(formula: str, terms: Iterable[str]) -> str:
    """Replace the terms of `formula`, but not its response, intercept or offsets.

    `formula` must not contain ``.``. Each of `terms` is the `Term.name` of one of its
    terms, or any term in formula syntax.
    """
    left, right = split_formula(formula)
    right_side = expand_terms(right, ())
    text_by_name = {
        ":".join(atom.name for atom in term): format_term(term)
        for term in right_side.terms
    }
    term_texts = [text_by_name.get(name, name) for name in terms if name != "Intercept"]
    prefix = RightHandSide(right_side.intercept, (), right_side.offsets)
    new_right = " + ".join([prefix.text, *term_texts])
    return update_formula(f"{render_tokens(left)} ~ 1", f"~ {new_right}")


def _has_dot(tokens: Tokens) -> bool:
    return any(token == _DOT or _has_dot(token.children) for token in tokens)


def _substitute_dot(tokens: Tokens, dot_tokens: Tokens) -> Tokens:
    if tokens == (_DOT,):
        return dot_tokens
    operand = dot_tokens[0] if len(dot_tokens) == 1 else Token("group", "(", dot_tokens)
    return tuple(
        operand
        if token == _DOT
        else token._replace(children=_substitute_dot(token.children, dot_tokens))
        for token in tokens
    )
