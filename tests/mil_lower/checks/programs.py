"""Programs from coremltools' own builder and exporter, and ways to damage them afterwards."""

import warnings

import numpy as np

from mil_lower.apple import ct, mb, types


def export(body, *shapes, target="iOS18", dtype=types.fp32, **options):
    """The protobuf of `body`, whose inputs have the given shapes or specs."""
    opset = getattr(ct.target, target)
    specs = [mb.TensorSpec(shape, dtype) if isinstance(shape, tuple) else shape for shape in shapes]
    program = mb.program(input_specs=specs, opset_version=opset)(body)
    options = {"compute_precision": ct.precision.FLOAT32, "pass_pipeline": ct.PassPipeline.EMPTY, **options}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ct.convert(program, minimum_deployment_target=opset, skip_model_load=True, **options).get_spec()


def flexible(*shapes, target="iOS18", state=False):
    """Two inputs, `x` and `y`, each a tuple, a `RangeDim` or a list of lengths."""
    declared = [
        ct.EnumeratedShapes([(n,) for n in shape])
        if isinstance(shape, list)
        else ct.Shape(shape if isinstance(shape, tuple) else (shape,))
        for shape in shapes
    ]
    inputs = [ct.TensorType(name, shape, np.float32) for name, shape in zip("xy", declared, strict=True)]
    specs = [tuple(shape.symbolic_shape) for shape in declared]
    if not state:
        return export(lambda x, y: (mb.relu(x=x), mb.relu(x=y)), *specs, target=target, inputs=inputs)
    spec = export(lambda x, y: (mb.relu(x=x), mb.relu(x=y)), *specs, inputs=inputs)
    donor = stateful((32,))
    spec.description.state.extend(donor.description.state)
    main(spec).inputs.append(main(donor).inputs[1])
    return spec


def stateful(shape):
    def body(x, total):
        return mb.coreml_update_state(state=total, value=mb.add(x=mb.read_state(input=total), y=x))

    return export(body, shape, mb.StateTensorSpec(shape, types.fp16), dtype=types.fp16)


def as_multifunction(spec):
    description = spec.description
    description.functions.add(name="main", input=description.input, output=description.output)
    description.defaultFunctionName = "main"
    del description.input[:], description.output[:]
    return spec


def main(spec):
    return spec.mlProgram.functions["main"]


def block(spec):
    return main(spec).block_specializations[main(spec).opset]


def find(spec, op_type):
    return next(op for op in block(spec).operations if op.type == op_type)


def retype(named, *, dtype=None, shape=None):
    declared = named.type
    tensor = (declared.stateType.wrappedType if declared.HasField("stateType") else declared).tensorType
    if dtype is not None:
        tensor.dataType = dtype
    if shape is not None:
        tensor.rank = len(shape)
        del tensor.dimensions[:]
        for dim in shape:
            tensor.dimensions.add().constant.size = dim


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)
