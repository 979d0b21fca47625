"""Every private name of PyTorch's that Opsmith uses, so that a new release has one file to break.

A name is looked up when it is first used, since importing Dynamo or Inductor takes seconds.
"""

import functools
import pkgutil
import sys
from typing import Any

import torch

#: By module, each name and the attribute that it stands for.
PRIVATE = {
    "torch._C": {
        "AutoDispatchBelowAutograd": "_AutoDispatchBelowAutograd",
        "DisableAutocast": "_DisableAutocast",
        "DisableTorchFunction": "DisableTorchFunction",
        "DisableTorchFunctionSubclass": "DisableTorchFunctionSubclass",
        "DispatchKey": "DispatchKey",
        "DispatchKeySet": "DispatchKeySet",
        "DispatchModeKey": "_TorchDispatchModeKey",
        "KEYS_AFTER_AUTOGRAD": "_after_autograd_keyset",
        "any_requires_grad": "_any_requires_grad",
        "are_transforms_active": "_are_functorch_transforms_active",
        "conv_backend": "_select_conv_backend",
        "conv_memory_format": "_conv_determine_backend_memory_format",
        "current_autograd_node": "_current_autograd_node",
        "current_backward_pass": "_current_graph_task_id",
        "demangle": "_demangle",
        "dispatch_keys": "_dispatch_keys",
        "dispatch_keys_after": "_dispatch_keyset_full_after",
        "dispatch_mode": "_get_dispatch_mode",
        "dispatch_mode_count": "_len_torch_dispatch_stack",
        "empty_strided_cpu": "_dynamo.guards._empty_strided_cpu",
        "empty_strided_cuda": "_dynamo.guards._empty_strided_cuda",
        "excluded_dispatch_keys": "_dispatch_tls_local_exclude_set",
        "ExcludeDispatchKeys": "_ExcludeDispatchKeyGuard",
        "ForceDispatchKeys": "_ForceDispatchKeyGuard",
        "fp32_precision": "_get_fp32_precision_getter",
        "FrameAction": "_dynamo.eval_frame._FrameAction",
        "FrameStrategy": "_dynamo.eval_frame._FrameExecStrategy",
        "function_mode_count": "_len_torch_function_stack",
        "has_fallback_at": "_dispatch_has_backend_fallback",
        "has_kernel_for": "_dispatch_has_kernel_for_dispatch_key",
        "included_dispatch_keys": "_dispatch_tls_local_include_set",
        "is_alias_of": "_is_alias_of",
        "is_any_autocast_enabled": "_is_any_autocast_enabled",
        "is_deterministic": "_get_deterministic_algorithms",
        "is_dispatch_key_excluded": "_dispatch_tls_is_dispatch_key_excluded",
        "is_dispatch_key_included": "_dispatch_tls_is_dispatch_key_included",
        "is_functorch_wrapped": "_functorch.is_functorch_wrapped_tensor",
        "is_jit_tracing": "_is_tracing",
        "jit_tracing_state": "_get_tracing_state",
        "jit_value_of": "_get_value_trace",
        "JitFloat": "FloatType",
        "JitInt": "IntType",
        "JitNumber": "NumberType",
        "next_sequence_number": "_autograd._get_sequence_nr",
        "operator_names": "_dispatch_get_all_op_names",
        "parse_dispatch_key": "_parse_dispatch_key",
        "pop_dispatch_mode": "_pop_torch_dispatch_stack",
        "push_dispatch_mode": "_push_on_torch_dispatch_stack",
        "reset_compiled_code": "_dynamo.eval_frame.reset_code",
        "set_dispatch_key_included": "_dispatch_tls_set_dispatch_key_included",
        "set_frame_strategy": "_dynamo.eval_frame.set_code_exec_strategy",
        "set_jit_tracing_state": "_set_tracing_state",
    },
    "torch": {
        "assert_async": "_assert_async",
        "from_functional": "_from_functional_tensor",
        "grouped_mm": "_grouped_mm",
        "InductorWrapper": "_TorchCompileInductorWrapper",
        "int_mm": "_int_mm",
        "is_functional": "_is_functional_tensor",
        "scaled_grouped_mm": "_scaled_grouped_mm",
        "scaled_mm": "_scaled_mm",
        "sync_functional": "_functionalize_sync",
    },
    "torch._dispatch.python": {"enable_python_dispatcher": "enable_python_dispatcher"},
    "torch._dynamo": {
        "dynamo_config": "config",
        "on_compile_end": "on_compile_end",
        "on_compile_start": "on_compile_start",
        "ConstantVariable": "variables.ConstantVariable",
        "GuardBuilder": "guards.GuardBuilder",
        "InstructionTranslator": "symbolic_convert.InstructionTranslator",
        "OptimizedModule": "eval_frame.OptimizedModule",
        "variable_handlers": "variables.builder.VariableBuilder._id_dispatch",
        "with_side_effects": "utils._disable_side_effect_safety_checks_for_current_subtracer",
        "wrap_inline": "external_utils.wrap_inline",
        "WrapperVariable": "variables.functions.WrapperUserFunctionVariable",
    },
    "torch._functorch._aot_autograd.utils": {"make_boxed": "make_boxed_func"},
    "torch._functorch.config": {"patch_aot_config": "patch"},
    "torch._functorch.pyfunctorch": {"outside_transforms": "temporarily_clear_interpreter_stack"},
    "torch._functorch.utils": {"allow_single_level_function": "enable_single_level_autograd_function"},
    "torch._guards": {"compiler_state": "_TLS", "detect_fake_mode": "detect_fake_mode"},
    "torch._higher_order_ops.auto_functionalize": {"functional_base": "get_base"},
    "torch._inductor": {"inductor_config": "config"},
    "torch._inductor.compile_fx": {"compile_fx": "compile_fx", "subgraph_names": "_get_subgraph_names"},
    "torch._inductor.custom_graph_pass": {"GraphPass": "CustomGraphPass", "hash_files": "get_hash_for_files"},
    "torch._inductor.fx_passes.post_grad": {
        "post_grad_passes": "pass_patterns",
        "view_to_reshape": "view_to_reshape",
    },
    "torch._inductor.ir": {"FallbackKernel": "FallbackKernel"},
    "torch._inductor.lowering": {"inductor_fallbacks": "fallbacks", "inductor_lowerings": "lowerings"},
    "torch._inductor.pattern_matcher": {
        "AnyCallOf": "CallFunctionVarArgs",
        "register_graph_pattern": "register_graph_pattern",
    },
    "torch._inductor.select_algorithm": {"extern_kernels": "extern_kernels"},
    "torch._inductor.virtualized": {"inductor_state": "V"},
    "torch._ops": {
        "higher_order_fallthroughs": "_HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS",
        "higher_order_operators": "_higher_order_ops",
        "HigherOrderOperator": "HigherOrderOperator",
        "OperatorBase": "OperatorBase",
        "OpOverload": "OpOverload",
        "pre_dispatch_mode": "_get_dispatch_mode_pre_dispatch",
    },
    "torch._prims_common": {"physical_order": "compute_elementwise_output_logical_to_physical_perm"},
    "torch._subclasses.fake_tensor": {"is_fake": "is_fake"},
    "torch._subclasses.functional_tensor": {"FunctionalTensor": "FunctionalTensor"},
    "torch.autograd": {"run_backward": "_engine_run_backward"},
    "torch.autograd.forward_ad": {"set_forward_grad_enabled": "_set_fwd_grad_enabled"},
    "torch.autograd.function": {
        "FunctionNode": "BackwardCFunction",
        "SingleLevelFunction": "_SingleLevelFunction",
    },
    "torch.backends": {"allow_flag_changes": "__allow_nonbracketed_mutation"},
    "torch.cuda": {"gpu_sleep": "_sleep"},
    "torch.fx.experimental.proxy_tensor": {"trace_for_make_fx": "_MakefxTracer._trace_inner"},
    "torch.library": {"python_definitions": "_defs"},
    "torch.utils._python_dispatch": {
        "DispatchMode": "TorchDispatchMode",
        "outside_dispatch_modes": "_disable_current_modes",
    },
    "torch.utils._pytree": {
        "GetAttrKey": "GetAttrKey",
        "register_pytree_node": "register_pytree_node",
        "tree_flatten": "tree_flatten",
        "tree_leaves": "tree_leaves",
        "tree_unflatten": "tree_unflatten",
    },
    "torch.utils.checkpoint": {"CheckpointFrame": "_CheckpointFrame"},
}
if torch.version.cuda:
    PRIVATE["torch._C"] |= {
        "current_gpu": "_cuda_getDevice",
        "current_raw_stream": "_cuda_getCurrentRawStream",
        "end_allocating_to_pool": "_cuda_endAllocateToPool",
    }

#: The modules whose import tells that Dynamo, or Inductor with its passes, is about to be used.
DYNAMO, INDUCTOR_PASSES = "torch._dynamo", "torch._inductor.fx_passes.post_grad"
MAKE_FX = "torch.fx.experimental.proxy_tensor"
#: The modules with the Python helpers around a call of any function on tensors.
CALL_HELPERS = ("torch._tensor", "torch._jit_internal")
FORWARD_AD_LEVEL = sys.intern("_current_level")
#: Those by which autograd runs a custom function's node. Releases after 2.11 run compiled code by the second.
BACKWARD_METHODS = [
    name for name in ("apply", "apply_boxed") if hasattr(torch.autograd.function.BackwardCFunction, name)
]


def __getattr__(name: str) -> Any:
    for module, names in PRIVATE.items():
        if name in names:
            return globals().setdefault(name, pkgutil.resolve_name(f"{module}:{names[name]}"))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def replace(name: str, value: Any) -> None:
    """Puts the value in PyTorch's module or class, where the name's own was."""
    module = next(module for module, names in PRIVATE.items() if name in names)
    *owners, attribute = PRIVATE[module][name].split(".")
    setattr(functools.reduce(getattr, owners, sys.modules[module]), attribute, value)


def scheduler_pass_class() -> Any:
    """Inductor turns its caches off for a scheduler's pass of any other class. In 2.11 it is a graph's."""
    passes = pkgutil.resolve_name("torch._inductor.custom_graph_pass")
    return getattr(passes, "CustomSchedulerPass", passes.CustomGraphPass)


def takes_lists_of_passes() -> bool:
    """Whether Inductor's hooks on a graph take several passes, as they do after 2.11."""
    return hasattr(pkgutil.resolve_name("torch._inductor.custom_graph_pass"), "get_custom_graph_passes")


def in_forward_ad() -> bool:
    return bool(vars(torch.autograd.forward_ad)[FORWARD_AD_LEVEL] >= 0)


def argument_names(overload: Any) -> list[str]:
    return [argument.name for argument in overload._schema.arguments]


def call_at_key(overload: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    return overload._op_dk(key, *args, **kwargs)


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling it runs more than its `forward`."""
    kinds = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
    everywhere = torch.nn.modules.module
    return "forward" in vars(module) or any(
        getattr(module, f"_{kind}") or getattr(everywhere, f"_global_{kind}") for kind in kinds
    )


def global_hooks() -> list[Any]:
    """Returns the hooks that see the tensors of every module's call."""
    everywhere = torch.nn.modules.module
    return [
        *everywhere._global_forward_pre_hooks.values(),
        *everywhere._global_forward_hooks.values(),
        *everywhere._global_backward_pre_hooks.values(),
        *everywhere._global_backward_hooks.values(),
    ]


def holder_of_hook(hook: Any) -> torch.Tensor:
    holder = torch.empty(0, device="cpu")
    holder._backward_hooks = {0: hook}
    return holder


def add_hooks_of(holder: torch.Tensor, node: Any) -> None:
    """The node will call the tensor's hooks before it runs."""
    node._register_hook_dict(holder)


def fake_of(fake_mode: Any, tensor: torch.Tensor) -> Any:
    """The fake tensor that the mode has made for a real one, or None."""
    return fake_mode.fake_tensor_converter._get_memo(tensor)
