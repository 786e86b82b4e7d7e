"""Numba's front end alone: a Python function becomes LLVM's IR, which the runtime then optimizes once.

Left to itself, Numba optimizes a function three times, and again in each caller.
"""

import functools
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import compiler
from numba.core.base import BaseContext
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin


class _Unoptimized(JITCodeLibrary):
    def _optimize_functions(self, module: llvm.ModuleRef) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _lowered(function: Callable[..., Any], argument_types: tuple[types.Type, ...]) -> compiler.CompileResult:
    flags, target = compiler.Flags(), cpu_target.target_context
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.forceinline, flags.error_model = True, "numpy"
    library = _Unoptimized(target.codegen(), function.__name__)
    return compiler.compile_extra(
        cpu_target.typing_context, target, function, argument_types, None, flags, {}, library
    )


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let kernels call `function`, with positional arguments. The caller's sizes become constants in it."""
    for_types = functools.cache(functools.partial(_lowered, function))

    class Template(AbstractTemplate):
        key = function

        def generic(self, argument_types: tuple[types.Type, ...], _: object) -> Any:
            return for_types(tuple(map(types.unliteral, argument_types))).signature

    def emit(context: BaseContext, builder: ir.IRBuilder, call: Any, values: Any) -> ir.Value:
        compiled = for_types(call.args)
        context.add_linking_libs([compiled.library])
        return context.call_internal_no_propagate(builder, compiled.fndesc, call, values)[1]

    infer_global(function, types.Function(Template))
    lower_builtin(function, types.VarArg(types.Any))(emit)
    return function


# Numba's functions give a status, and take places for their result and for an exception.
_AS_C_FUNCTION = """
declare i32 @"{inner}"(ptr, ptr, {parameters})
define i64 @{name}({parameters}) {{
  %result = alloca i64
  %exception = alloca ptr
  %status = call i32 @"{inner}"(ptr %result, ptr %exception, {parameters})
  %value = load i64, ptr %result
  ret i64 %value
}}
"""


@global_compiler_lock
def as_module(function: Callable[..., int], name: str) -> llvm.ModuleRef:
    """Give a module that exports only `name`: a C function whose arguments and result are 64-bit integers."""
    count = function.__code__.co_argcount
    compiled = _lowered(function, (types.int64,) * count)
    parameters = ", ".join(f"i64 %argument{i}" for i in range(count))
    text = _AS_C_FUNCTION.format(name=name, inner=compiled.fndesc.mangled_name, parameters=parameters)
    compiled.library.finalize()
    module = compiled.library._final_module
    module.link_in(llvm.parse_assembly(text))
    for each in (*module.functions, *module.global_variables):
        if not each.is_declaration and each.name != name:
            each.linkage = "internal"
    return module
