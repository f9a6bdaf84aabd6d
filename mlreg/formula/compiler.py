"""Static analysis and compilation of an expression.

Most operations are strict: their value is missing wherever an operand is. R's
``ifelse``, ``&``, ``|``, ``%in%`` and ``is.na``, and their NumPy and pandas
counterparts, are not. An expression is split at those operations into a tree, so that
its strict nodes, which may call any function, receive only complete rows.
"""

import ast
import enum
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType

import numpy as np

from mlreg._typing import Bools
from mlreg.errors import FormulaError
from mlreg.formula.function_table import (
    FACTOR_FUNCTIONS,
    MULTICOLUMN_FUNCTIONS,
    MULTICOLUMN_METHODS,
    STEP_FUNCTIONS,
)
from mlreg.formula.functions import Columns, Value, is_na, require_floats
from mlreg.formula.transforms import TRANSFORMS

_ARITHMETIC_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.USub: "neg",
    ast.UAdd: "pos",
}
_LOGICAL_OPERATORS: dict[type, str] = {ast.And: "logical_and", ast.Or: "logical_or"}
_COMPARISON_OPERATORS = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.In: "in",
    ast.NotIn: "not in",
    ast.Is: "is_",
    ast.IsNot: "is_not",
}
_STEP_OPERATORS = ast.FloorDiv, ast.Mod, ast.And, ast.Or, ast.Not, ast.Invert
#: The methods of a Series that skip its missing values.
_SUMMARY_METHODS = "mean", "median", "min", "max", "quantile"
#: The keywords that pass an operand, in the order of the positional arguments.
_OPERAND_KEYWORDS = "test", "yes", "no", "cond", "other", "value", "x"


class MissingRule(enum.Enum):
    """The rows in which the value of an operation is missing."""

    STRICT = "where any operand is missing"
    SELECT = "where the test is missing, or the operand that it selects"
    LOGIC = "where the non-missing operands do not determine it"
    STATISTIC = "where any operand is missing; it has one value for all other rows"
    COALESCE = "where all operands are missing"
    NEVER = "nowhere"
    SUMMARY = "nowhere; it is a statistic of the non-missing values"


_FUNCTIONS_BY_RULE = {
    MissingRule.SELECT: "ifelse where mask",
    MissingRule.LOGIC: "logical_and logical_or",
    MissingRule.COALESCE: "fillna combine_first fmin fmax",
    MissingRule.NEVER: "is_na isna isnull notna notnull isnan isfinite isin nan_to_num",
    MissingRule.STATISTIC: "mean var sd median quantile min max",
    MissingRule.SUMMARY: "nanmean nanmedian nanmin nanmax",
}
_RULE_BY_FUNCTION = {
    name: rule for rule, names in _FUNCTIONS_BY_RULE.items() for name in names.split()
}


@dataclass(frozen=True)
class CompiledExpression:
    """The bytecode of an expression, and the results of its static analysis."""

    #: Each operator and call is dispatched to `Evaluator`. None for a bare column.
    code: CodeType | None
    #: The columns that it reads.
    variables: tuple[str, ...]
    #: The columns that it converts to factors.
    factor_variables: frozenset[str] = frozenset()
    #: The columns that it passes to a step function.
    step_variables: frozenset[str] = frozenset()
    #: The names that are not columns, each with its first dotted form.
    free_names: tuple[tuple[str, str], ...] = ()
    #: The functions and methods that it calls.
    called_names: frozenset[str] = frozenset()
    #: Whether it uses an attribute or item of a column, and so requires pandas.
    has_methods: bool = False
    #: Whether it is provably row-wise, provided that its functions are built in.
    is_elementwise: bool = True
    #: Whether it may use a column as a list, an option or the codes of a factor.
    reads_all_rows: bool = False


@functools.lru_cache(maxsize=32_768)
def compile_source(source: str) -> CompiledExpression:
    """Analyse and compile Python source in which each column is ``Q('name')``."""
    tree = parse_source(source)
    if (name := get_column_name(tree)) is not None:
        return CompiledExpression(None, (name,))
    nodes = list(ast.walk(tree))
    if any(isinstance(node, ast.Lambda | ast.comprehension) for node in nodes):
        raise FormulaError(
            "A formula can't contain a lambda or a comprehension. Define a function."
        )
    call_keys = assign_call_keys(tree)
    for call in filter(has_output_argument, call_keys):
        raise FormulaError(f"{ast.unparse(call.func)} is given too many arguments.")
    factor_calls = (c for c in call_keys if get_callee_name(c) in FACTOR_FUNCTIONS)
    factor_arguments = (get_column_name(x) for call in factor_calls for x in call.args)
    lookups = [n for n in nodes if isinstance(n, ast.Attribute | ast.Subscript)]
    step_nodes = filter(_is_step_function, nodes)
    reads_all_rows = any(map(_reads_all_rows, nodes))
    return CompiledExpression(
        variables=tuple(dict.fromkeys(find_columns(tree))),
        factor_variables=frozenset(n for n in factor_arguments if n is not None),
        step_variables=frozenset(
            name for node in step_nodes for name in find_columns(node)
        ),
        free_names=_find_free_names(nodes),
        called_names=frozenset(map(get_callee_name, call_keys)),
        has_methods=any(True for node in lookups for _ in find_columns(node.value)),
        is_elementwise=all(map(is_ufunc, lookups)) and not reads_all_rows,
        reads_all_rows=reads_all_rows,
        code=_compile_tree(tree, call_keys),  # Evaluated last: it mutates `tree`.
    )


def parse_source(source: str) -> ast.expr:
    """Parse a Python expression."""
    return ast.parse(source, mode="eval").body


def assign_call_keys(tree: ast.AST) -> dict[ast.Call, str]:
    """Return the key of each call in `Expression.states`: its post-order index."""

    def find_calls(node: ast.AST) -> Iterator[ast.Call]:
        for child in ast.iter_child_nodes(node):
            yield from find_calls(child)
        if isinstance(node, ast.Call) and get_column_name(node) is None:
            yield node

    return {call: str(index) for index, call in enumerate(find_calls(tree), 1)}


def get_column_name(node: ast.AST) -> str | None:
    """Return the name in ``Q('name')``, or None for any other node."""
    match node:
        case ast.Call(ast.Name("Q"), [ast.Constant(str(name))], []):
            return name
    return None


def get_numpy_member(node: ast.AST) -> str:
    """Return the name in ``np.name``, or "" for any other node."""
    match node:
        case ast.Attribute(ast.Name("np" | "numpy"), name):
            return name
    return ""


def get_callee_name(call: ast.Call) -> str:
    """Return the name of the function or method that `call` calls."""
    return getattr(call.func, "id", None) or getattr(call.func, "attr", "")


def is_ufunc(node: ast.AST) -> bool:
    """Whether `node` names an elementwise NumPy ufunc."""
    member = vars(np).get(get_numpy_member(node))
    return isinstance(member, np.ufunc) and member.signature is None


def has_output_argument(call: ast.Call) -> bool:
    """Whether `call` passes a ufunc an array to overwrite."""
    return is_ufunc(call.func) and (
        len(call.args) > getattr(np, get_callee_name(call)).nin
        or any(keyword.arg in ("out", None) for keyword in call.keywords)
    )


def find_columns(node: ast.AST) -> Iterator[str]:
    """Yield the name of each column that `node` reads."""
    if (name := get_column_name(node)) is not None:
        yield name
    for child in ast.iter_child_nodes(node):
        yield from find_columns(child)


def _reads_all_rows(node: ast.AST) -> bool:
    """Whether `node` may use a column as a list, an option or factor codes."""
    operands: Sequence[ast.AST] = ()
    match node:
        case ast.Call(
            ast.Name("as_numeric" | "as_integer"),
            [ast.Compare() | ast.BoolOp() | ast.UnaryOp() | ast.BinOp()],
        ):
            return False  # The value of an operator is never a declared factor.
        case (
            ast.Call(ast.Name("c" | "as_numeric" | "as_integer"), args)
            | ast.List(args)
            | ast.Tuple(args)
            | ast.Compare(_, [ast.In() | ast.NotIn()], args)
        ):
            operands = args
        case ast.Call(ast.Name(name)) if name in MULTICOLUMN_FUNCTIONS:
            return False
        case ast.Call(ast.Attribute(_, name)) if name in MULTICOLUMN_METHODS:
            return False
        case ast.Call(_, args, keywords):
            operands = [*args[1:], *keywords]
        case ast.BinOp(_, ast.MatMult()):
            return True
    return any(True for operand in operands for _ in find_columns(operand))


def _is_step_function(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return get_callee_name(node) in STEP_FUNCTIONS
    operator = getattr(node, "op", None)
    return isinstance(node, ast.Compare) or isinstance(operator, _STEP_OPERATORS)


def _find_free_names(nodes: list[ast.AST]) -> tuple[tuple[str, str], ...]:
    dotted_names: dict[str, str] = {}
    for node in nodes:  # In breadth-first order, a.b.c precedes a.
        root = node
        while isinstance(root, ast.Attribute):
            root = root.value
        if isinstance(root, ast.Name) and root.id != "Q":
            dotted_names.setdefault(root.id, ast.unparse(node))
    return tuple(dotted_names.items())


def _compile_tree(tree: ast.AST, call_keys: Mapping[ast.Call, str]) -> CodeType:
    expression = ast.Expression(_HookInserter(call_keys).visit(tree))
    return compile(ast.fix_missing_locations(expression), "<formula>", "eval")


class _HookInserter(ast.NodeTransformer):
    """Replaces each operator and call by a call of a hook that `Evaluator` defines."""

    def __init__(self, call_keys: Mapping[ast.Call, str]) -> None:
        self.call_keys = call_keys

    def visit(self, node: ast.AST) -> ast.expr:
        match self.generic_visit(node):
            case ast.Call(function, args, keywords) as call if call in self.call_keys:
                call = _create_hook_call("_call", self.call_keys[call], function, *args)
                call.keywords = keywords
                return call
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC_OPERATORS:
                return _create_operator_call(op, left, right)
            case ast.UnaryOp(op, operand):
                return _create_operator_call(op, operand)
            case ast.BoolOp(op, operands):
                return _create_operator_call(op, *operands)
            case ast.Compare(left, ops, comparators):
                triples = zip(ops, [left, *comparators], comparators, strict=False)
                calls = [_create_comparison_call(*triple) for triple in triples]
                return _create_operator_call(ast.And(), *calls) if ops[1:] else calls[0]
        return node  # type: ignore[return-value]


def _create_operator_call(op: ast.AST, *operands: ast.expr) -> ast.Call:
    if (name := _ARITHMETIC_OPERATORS.get(type(op))) is not None:
        return _create_hook_call("_arithmetic", name, *operands)
    name = _LOGICAL_OPERATORS.get(type(op), "logical_not")  # `not` or `~`.
    return _create_hook_call("_logic", name, *operands)


def _create_comparison_call(op: ast.cmpop, left: ast.expr, right: ast.expr) -> ast.Call:
    column_names = ast.Tuple([ast.Constant(get_column_name(x)) for x in (left, right)])
    name = _COMPARISON_OPERATORS[type(op)]
    return _create_hook_call("_compare", name, left, right, column_names)


def _create_hook_call(hook_name: str, key: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(hook_name, ast.Load()), [ast.Constant(key), *args], [])


@dataclass(frozen=True)
class OperationNode:
    """A column, or code that reads the value of each operand as ``Q('key')``."""

    rule: MissingRule
    code: CodeType | None
    #: The operands in argument order, by key. The key of a column is its name.
    operands: Mapping[str, OperationNode] = frozendict()
    #: The name of the column, if `code` is None.
    column: str | None = None
    #: Whether `code` calls a transform.
    has_transform: bool = False

    @functools.cached_property
    def is_rowwise(self) -> bool:
        """Whether it has one value per row."""
        if self.rule in (MissingRule.STATISTIC, MissingRule.SUMMARY):
            return False
        return self.code is None or any(x.is_rowwise for x in self.operands.values())

    @functools.cached_property
    def required_columns(self) -> frozenset[str]:
        """The columns whose missing values always make its value missing."""
        if self.column is not None:
            return frozenset([self.column])
        column_sets = [operand.required_columns for operand in self.operands.values()]
        match self.rule:
            case MissingRule.STRICT | MissingRule.STATISTIC:
                return frozenset().union(*column_sets)
            case MissingRule.SELECT:
                return column_sets[0] | (column_sets[1] & column_sets[2])
            case MissingRule.LOGIC | MissingRule.COALESCE:
                return frozenset.intersection(*column_sets)
        return frozenset()

    def find_missing(
        self, columns: Columns, evaluate: Callable[[OperationNode], Value]
    ) -> Bools:
        """Return the rows in which it is missing, evaluating only its conditions."""
        if self.column is not None:
            return is_na(columns[self.column])
        if self.rule in (MissingRule.NEVER, MissingRule.SUMMARY):
            return np.array(False)
        if self.rule is MissingRule.LOGIC or not self.operands:
            return np.array(False) if self.has_transform else is_na(evaluate(self))
        operands = list(self.operands.values())
        if self.rule is MissingRule.SELECT:
            test = require_floats(evaluate(operands[0]))
            yes, no = (x.find_missing(columns, evaluate) for x in operands[1:])
            return np.isnan(test) | np.where(test, yes, no)
        masks = [operand.find_missing(columns, evaluate) for operand in operands]
        combine = np.logical_and if self.rule is MissingRule.COALESCE else np.logical_or
        return functools.reduce(combine, masks)


@functools.lru_cache(maxsize=32_768)
def build_operation_tree(source: str) -> OperationNode:
    """Split an expression at its transforms and non-strict operations."""
    root = parse_source(source)
    return _build_node(root, assign_call_keys(root))


def _build_node(root: ast.AST, call_keys: Mapping[ast.Call, str]) -> OperationNode:
    if (name := get_column_name(root)) is not None:
        return OperationNode(MissingRule.STRICT, None, column=name)
    rule, children = _classify_operation(root)
    if rule in (MissingRule.STRICT, MissingRule.STATISTIC):
        children = list(_find_strict_operands(root))
    operands, key_by_node = {}, {}
    for index, child in enumerate(children):
        key = get_column_name(child)
        if key is None or (key in operands and rule is not MissingRule.STRICT):
            key = f"\0{index}"  # No column has this name.
        operands[key], key_by_node[child] = _build_node(child, call_keys), key

    class OperandReplacer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            if node not in key_by_node:
                return self.generic_visit(node)
            return parse_source(f"Q({key_by_node[node]!r})")

    tree = OperandReplacer().visit(root)
    has_transform = any(map(_is_transform, ast.walk(tree)))
    code = _compile_tree(tree, call_keys)
    return OperationNode(rule, code, operands, has_transform=has_transform)


def _find_strict_operands(root: ast.AST) -> Iterator[ast.AST]:
    """Yield the columns, transform calls and non-strict operations that `root` reads.

    A transform is an operand so that it is fitted to all rows in which its arguments
    are complete, even if other columns are missing there.
    """
    for child in ast.iter_child_nodes(root):
        if (
            get_column_name(child) is not None
            or _classify_operation(child)[0] is not MissingRule.STRICT
            or (isinstance(child, ast.Call) and _is_transform(child.func))
        ):
            yield child
        else:
            yield from _find_strict_operands(child)


def _is_transform(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id in TRANSFORMS


def _classify_operation(node: ast.AST) -> tuple[MissingRule, Sequence[ast.AST]]:
    """Return the rule of an operation and, unless it is strict, its operands."""
    match node:
        case ast.BoolOp(_, values):
            return MissingRule.LOGIC, values
        case ast.Compare(left, [ast.In() | ast.NotIn()], [right]):
            return MissingRule.NEVER, [left, right]
        case ast.Call(ast.Attribute(ast.Attribute(text, "str")), _, keywords) if any(
            keyword.arg == "na" for keyword in keywords
        ):
            return MissingRule.NEVER, [text]
        case ast.Call(function, args, keywords) if get_column_name(node) is None:
            name, kwargs = get_callee_name(node), {k.arg: k.value for k in keywords}
            receiver = getattr(function, "value", None)
            rule = _RULE_BY_FUNCTION.get(name, MissingRule.STRICT)
            if rule is MissingRule.STATISTIC and receiver is not None:
                rule = MissingRule.STRICT  # np.max([a, b], 0) has one value per row.
            if _read_na_rm(kwargs.get("na_rm")):
                is_rowwise = name in ("pmin", "pmax")
                rule = MissingRule.COALESCE if is_rowwise else MissingRule.SUMMARY
            operands = [*args, *(kwargs[k] for k in _OPERAND_KEYWORDS if k in kwargs)]
            if receiver is not None and not isinstance(receiver, ast.Name):
                rule = MissingRule.SUMMARY if name in _SUMMARY_METHODS else rule
                # The operands of a selection are in the order test, yes, no.
                operands.insert({"where": 1, "mask": 2}.get(name, 0), receiver)
            if operands and (rule is not MissingRule.SELECT or len(operands) == 3):
                return rule, operands
    return MissingRule.STRICT, []


def _read_na_rm(node: ast.expr | None) -> bool:
    if node is not None and not isinstance(node, ast.Constant):
        raise FormulaError(
            f"na.rm must be the literal TRUE or FALSE, not {ast.unparse(node)}."
        )
    return node is not None and bool(node.value)
