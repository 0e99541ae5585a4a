"""The CUDA C++ printer: statements, and the translation unit around them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from gemmsmith.compiler.cuda import ptx
from gemmsmith.compiler.cuda.expressions import expression
from gemmsmith.compiler.cuda.names import symbol
from gemmsmith.compiler.cuda.ptx import emit
from gemmsmith.compiler.cuda.scalars import ALIASES, UNSIGNED, type_name
from gemmsmith.compiler.cuda.source import CudaSource, Slot
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import CompileError
from gemmsmith.core.targets import TARGETS
from gemmsmith.ir import machine as m
from gemmsmith.ir import walk
from gemmsmith.ir.expr import Const, Expr, Var
from gemmsmith.ir.facts import facts, limits
from gemmsmith.ir.signature import SHARED_ALIGNMENT, Signature

# Statements as C++: control flow here, and each instruction as `ptx` spells it.

_FORMATS = {dtypes.float32: "%.9g", dtypes.float64: "%.17g", dtypes.int64: "%lld", dtypes.uint64: "%llu"}
# A step of a 64-bit counter, which stops at the end of its range.
_ADVANCE = """
    s64 $name(s64 counter, s64 stop, s64 step) {
      const u64 left = u64(stop) - u64(counter);
      return (step > 0 ? left > u64(step) : left < u64(step)) ? counter + step : stop;
    }"""


def write_body(source: CudaSource, body: m.Body) -> None:
    for statement in body:
        source.locate(statement.location)
        try:
            _write(source, statement)
        except CompileError as error:
            error.location = error.location or statement.location
            raise


def _write(source: CudaSource, statement: m.Statement) -> None:
    match statement:
        case m.Let(var, value):
            text = expression(source, value)
            source.line(f"const {type_name(var.dtype)} {source.declare(var)} = {text};")
        case m.ReadParameter(var, position, entry):
            field = f"entries.at[{expression(source, entry)}].{source.fields[position]}"
            source.line(f"const {type_name(var.dtype)} {source.declare(var)} = {field};")
        case m.Assign(target, value):
            source.line(f"{expression(source, target)} = {expression(source, value)};")
        case m.If(condition, (m.Store() as store,), ()) if not _indexes_registers(store):
            # NVRTC would branch round the instruction, at several times the cost.
            emit(source, ptx.guarded_store(store, condition))
        case m.If(condition, then, otherwise):
            _nest(source, f"if ({expression(source, condition)}) {{", then)
            if otherwise:
                _nest(source, "} else {", otherwise)
            source.line("}")
        case m.For():
            _write_for(source, statement)
        case m.Loop(body):
            _nest(source, "while (true) {", body)
            source.line("}")
        case m.Break():
            source.line("break;")
        case m.Continue():
            source.line("continue;")
        case m.Print(parts):
            _write_print(source, parts)
        case m.Trap(message):
            file, line = _string(PurePath(statement.location.file).name), statement.location.line
            source.line(f'::__assertfail({_string(message)}, {file}, {line}, "T.device_assert", 1);')
        case m.Atomic() if not ptx.has_instruction(statement, source.target):
            ptx.compare_and_swap_loop(source, statement)
        case _:
            _write_instruction(source, statement)


def _write_print(source: CudaSource, parts: Sequence[str | Expr]) -> None:
    form = "".join(
        part.replace("%", "%%") if isinstance(part, str) else _FORMATS[part.dtype] for part in parts
    )
    values = [expression(source, part) for part in parts if not isinstance(part, str)]
    arguments = ", ".join([_string(form + "\n"), *values])
    source.line(f"::printf({arguments});")


def _string(text: str) -> str:
    """A C++ literal. Anything that could mean something there is an octal escape."""
    escaped = re.sub(rb"[^\w %.,:=()\[\]-]", lambda match: b"\\%03o" % match[0][0], text.encode())
    return f'"{escaped.decode()}"'


def _indexes_registers(statement: m.Statement) -> bool:
    """Such an index may be in range only where the statement runs."""
    nodes = (node for expr in walk.expressions(statement) for node in expr.walk())
    return any(isinstance(node, m.Register) and not isinstance(node.index, Const) for node in nodes)


def _write_instruction(source: CudaSource, statement: m.Statement) -> None:
    for spell in ptx.SPELLERS:
        instruction = spell(statement, source.target)
        if instruction is not None:
            emit(source, instruction)
            return
    raise CompileError(f"{type(statement).__name__} has no spelling in CUDA")


def _nest(source: CudaSource, opening: str, body: m.Body) -> None:
    source.line(opening)
    with source.indented():
        write_body(source, body)


def _write_for(source: CudaSource, loop: m.For) -> None:
    start = expression(source, loop.start)
    stop, step = _read_once(source, "stop", loop.stop), _read_once(source, "step", loop.step)
    if loop.unroll is not None:
        source.line("#pragma unroll" if loop.unroll else "#pragma unroll 1")
    wider = loop.var.dtype if source.strict_overflow and loop.var.dtype.itemsize == 8 else _counter_type(loop)
    dtype = wider or loop.var.dtype
    with source.names.scope():
        name = source.declare(loop.var)
        counter = name if dtype is loop.var.dtype else source.names.fresh(f"{name}_counter")
        test, advance = ">" if facts(loop.step).high < 0 else "<", f"{counter} += {step}"
        if wider is None:
            advance = f"{counter} = {source.helpers.function('advance', _ADVANCE)}({counter}, {stop}, {step})"
        source.line(f"for ({type_name(dtype)} {counter} = {start}; {counter} {test} {stop}; {advance}) {{")
        with source.indented():
            if counter != name:
                source.line(f"const {type_name(loop.var.dtype)} {name} = {counter};")
            write_body(source, loop.body)
    source.line("}")


def _read_once(source: CudaSource, name: str, bound: Expr) -> str:
    text = expression(source, bound)
    return source.bind(name, bound.dtype, text) if bound.operands else text


def _counter_type(loop: m.For) -> DType | None:
    """A type in which the step past the end cannot overflow, if there is one."""
    start, stop, step, whole = facts(loop.start), facts(loop.stop), facts(loop.step), limits(loop.var.dtype)
    fits = stop.low + 1 + step.low >= whole.low if step.high < 0 else stop.high - 1 + step.high <= whole.high
    if fits:
        return loop.var.dtype
    if loop.var.dtype.kind == "int" and min(start.low, stop.low, step.high) >= 0:
        return UNSIGNED[loop.var.dtype.itemsize]
    return dtypes.int64 if loop.var.dtype.itemsize < 8 else None


# A whole kernel as one CUDA C++ translation unit.

_TENSOR_MAP = "struct __align__(64) TensorMap { u64 opaque[16]; };"
# Declaring a larger alignment would let the compiler drop the rounding of the base.
_SHARED_MEMORY = "extern __shared__ __align__(16) u8 shared_memory[];"
_SHARED_BASE = (
    f"(s32(__cvta_generic_to_shared(shared_memory)) + {SHARED_ALIGNMENT - 1}) & -{SHARED_ALIGNMENT}"
)


def print_kernel(kernel: m.Kernel) -> str:
    signature = kernel.signature
    source = CudaSource(TARGETS[signature.target], kernel.strict_overflow)
    head = _head(source, signature)
    for thing in kernel.hardware_variables:
        source.declare(thing)
    for file in kernel.register_files:
        source.declare(file)
    write_body(source, kernel.body)
    function = [*head, *(f"  {line}" for line in _prologue(source, kernel)), *source.lines, "}"]
    parts = [
        f"// Generated by gemmsmith for {signature.target}. Build it with --fmad=false.",
        "\n".join([*ALIASES, *([_TENSOR_MAP] if signature.tensor_maps else []), _SHARED_MEMORY]),
        *_list_types(source, signature),
        *source.helpers.text(),
        "\n".join(function),
    ]
    return "\n\n".join(parts) + "\n"


def _head(source: CudaSource, signature: Signature) -> list[str]:
    attributes = f"__launch_bounds__({signature.threads}, {signature.min_resident_blocks})"
    if signature.cluster != (1, 1, 1):
        attributes += f" __cluster_dims__{signature.cluster}"
    # Named first, so that a clash renames a tensor map and not the user's parameter.
    source.fields = [source.declare(var) for var in signature.parameters]
    scalars = [f"const {_declaration(source, var)}" for var in signature.parameters]
    kind = "TensorMap"
    if signature.capacity:
        scalars, kind = ["const __grid_constant__ List<Entry> entries"], "List<TensorMap>"
    maps = [f"const __grid_constant__ {kind} {source.declare(each)}" for each in signature.tensor_maps]
    parameters = ",".join(f"\n    {parameter}" for parameter in (*maps, *scalars))
    return [f'extern "C" __global__ void {attributes}', f"{symbol(signature.name)}({parameters}) {{"]


def _declaration(source: CudaSource, var: Var) -> str:
    return f"{type_name(var.dtype)} {source.names.find(var)}"


def _list_types(source: CudaSource, signature: Signature) -> Iterator[str]:
    if signature.capacity:
        fields = "".join(f"  {_declaration(source, var)};\n" for var in signature.entry_fields)
        yield f"struct Entry {{\n{fields}}};"
        yield f"template <class Item> struct List {{ Item at[{signature.capacity}]; }};"


def _prologue(source: CudaSource, kernel: m.Kernel) -> list[str]:
    """The hardware's variables and the register files, as far as the body uses them."""
    values = {
        # Through a shuffle, so that ptxas keeps whatever depends on it in uniform registers.
        kernel.warp: "__shfl_sync(0xffffffff, threadIdx.x / 32, 0)",
        kernel.lane: "threadIdx.x % 32",
        **{var: f"blockIdx.{axis}" for var, axis in zip(kernel.block, "xyz", strict=True)},
        kernel.cluster_rank: _cluster_rank(source, kernel),
        kernel.shared_base: _SHARED_BASE,
    }
    files = [file for file in kernel.register_files if file in source.used]
    listed = zip(kernel.signature.parameters, source.fields, strict=True) if kernel.signature.capacity else ()
    return [
        *(
            f"const {_declaration(source, var)} = entries.at[0].{name};"
            for var, name in listed
            if var in source.used
        ),
        *(
            f"const s32 {source.name_of(var)} = {value};"
            for var, value in values.items()
            if var in source.used
        ),
        *(f"{type_name(file.dtype)} {source.name_of(file)}[{file.size}];" for file in files),
    ]


def _cluster_rank(source: CudaSource, kernel: m.Kernel) -> str:
    if kernel.signature.cluster == (1, 1, 1) or kernel.cluster_rank not in source.used:
        return "0"
    result = (Slot("d", dtypes.int32, "return"),)
    return source.helpers.instruction("mov.u32 $d, %%cluster_ctarank;", result, "pure", "cluster_rank") + "()"
