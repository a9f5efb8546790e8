"""Small packages made by coremltools, whose results can be worked out by hand."""

import warnings

import numpy as np

from mil_lower.apple import ct, mb, types

IOS18 = ct.target.iOS18


def save(program, path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ct.convert(program, minimum_deployment_target=IOS18, skip_model_load=True, **options).save(str(path))
    return path


def doubler(folder):
    """y = 2x, in fp16 throughout."""

    @mb.program(input_specs=[mb.TensorSpec((3,), types.fp16)], opset_version=IOS18)
    def program(x):
        return mb.mul(x=x, y=np.float16(2), name="y")

    return save(program, folder / "doubler.mlpackage")


def tally(folder):
    """The functions `add` and `scale` combine x with the state `total`, and return the new total as y.

    The function `double` has no state.
    """

    def combining(op):
        specs = [mb.TensorSpec((1,), types.fp16), mb.StateTensorSpec((1,), types.fp16)]

        @mb.program(input_specs=specs, opset_version=IOS18)
        def program(x, total):
            new = mb.coreml_update_state(state=total, value=op(x=mb.read_state(input=total), y=x))
            return mb.identity(x=new, name="y")

        return program

    functions = ct.utils.MultiFunctionDescriptor()
    for name, op in (("add", mb.add), ("scale", mb.mul)):
        functions.add_function(str(save(combining(op), folder / f"{name}.mlpackage")), "main", name)
    functions.add_function(str(doubler(folder)), "main", "double")
    functions.default_function_name = "add"
    ct.utils.save_multifunction(functions, str(folder / "tally.mlpackage"))
    return folder / "tally.mlpackage"


def colour_classifier(folder):
    """Scores a 2×4 image by the mean of each channel, over 255."""

    @mb.program(input_specs=[mb.TensorSpec((1, 3, 2, 4))], opset_version=IOS18)
    def program(x):
        return mb.reduce_mean(x=x, axes=[2, 3])

    image = ct.ImageType("x", (1, 3, 2, 4), scale=1 / 255)
    labels = ct.ClassifierConfig(["red", "green", "blue"])
    return save(program, folder / "colours.mlpackage", inputs=[image], classifier_config=labels)


def negative(folder):
    """Turns the 2×4 image x into its negative, y."""

    @mb.program(input_specs=[mb.TensorSpec((1, 3, 2, 4))], opset_version=IOS18)
    def program(x):
        return mb.sub(x=255.0, y=x, name="y")

    program.functions["main"].set_output_types([ct.ImageType("y")])
    return save(program, folder / "negative.mlpackage", inputs=[ct.ImageType("x", (1, 3, 2, 4))])


def f16(*values):
    return np.array(values, np.float16)


def filled(*colour):
    return np.full((2, 4, 3), colour, np.uint8)
