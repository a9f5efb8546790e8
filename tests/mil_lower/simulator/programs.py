"""Saves programs written with coremltools' builder, so that these tests do not lean on our lowering."""

import numpy as np

from mil_lower.apple import ct, mb, types
from mil_lower.package.reading import read_package
from mil_lower.simulator import Simulator


def f32(*values):
    return np.array(values, np.float32)


def f16(*values):
    return np.array(values, np.float16)


def i32(*values):
    return np.array(values, np.int32)


def spec(array):
    return mb.TensorSpec(array.shape, types.numpy_type_to_builtin_type(array.dtype))


def save(path, build, specs, target=ct.target.iOS18, **options):
    program = mb.program(input_specs=specs, opset_version=target)(build)
    options = {"pass_pipeline": ct.PassPipeline.EMPTY, "compute_precision": ct.precision.FLOAT32} | options
    ct.convert(program, minimum_deployment_target=target, skip_model_load=True, **options).save(str(path))
    return read_package(path)


def run(folder, build, *arrays, target=ct.target.iOS18):
    """The outputs of `build` on `arrays`, in order."""
    package = save(folder / "model.mlpackage", build, [spec(array) for array in arrays], target)
    names = [feature.name for feature in package.spec.description.input]
    return list(Simulator(package).predict(dict(zip(names, arrays, strict=True))).values())


def operations(package):
    function = package.spec.mlProgram.functions["main"]
    return function.block_specializations[function.opset].operations
