import numpy as np
import pytest

from mil_lower.apple import MIL_pb2, ct, mb, types
from mil_lower.checks import Finding, broken_rules
from mil_lower.package.program import Program
from tests.mil_lower.checks.programs import (
    as_multifunction,
    block,
    export,
    find,
    flexible,
    main,
    ones,
    retype,
    stateful,
)


def relu(target="iOS18", dtype=types.fp32):
    return export(lambda x: mb.relu(x=x, name="y"), (2, 3), target=target, dtype=dtype)


def padded(pad, mode, shape=(2, 3, 4)):
    return export(lambda x: mb.pad(x=x, pad=pad, mode=mode), shape)


def branch(inner=lambda x: mb.relu(x=x)):
    def body(x):
        positive = mb.greater(x=mb.reduce_sum(x=x), y=0.0)
        return mb.cond(pred=positive, _true_fn=lambda: inner(x), _false_fn=lambda: mb.abs(x=x))

    return export(body, (2, 3, 4))


def loop(step=lambda value, outer: mb.add(x=value, y=outer), limit=3):
    def body(x):
        outer = mb.relu(x=x)
        return mb.while_loop(
            _cond=lambda i, value: mb.less(x=i, y=limit),
            _body=lambda i, value: (mb.add(x=i, y=1), step(value, outer)),
            loop_vars=(0, x),
        )[1]

    return export(body, (2,))


def chosen(*shapes):
    return export(lambda x, a, b: mb.select(cond=mb.greater(x=x, y=0.0), a=a, b=b), *shapes)


def weighted(dtype=np.float32, target="iOS18"):
    builtin = types.numpy_type_to_builtin_type(dtype)
    return export(lambda x: mb.add(x=x, y=ones(100, dtype=dtype)), (100,), dtype=builtin, target=target)


def convolved():
    return export(lambda x, w, b: (mb.conv(x=x, weight=w, bias=ones(2)), mb.relu(x=b)), (1, 2, 8), (2, 2, 3), (2,))


def palettized():
    def body(x):
        lut = np.arange(256, dtype=np.float16).reshape(1, 1, 1, 1, 256, 1)
        return mb.conv(x=x, weight=mb.constexpr_lut_to_dense(indices=ones(4, 2, 3, 3, dtype=np.uint8), lut=lut))

    return export(body, (1, 2, 8, 8), dtype=types.fp16)


def classifier():
    return export(
        lambda x: mb.softmax(x=mb.reduce_mean(x=x, axes=[2, 3])),
        (1, 3, 4, 4),
        inputs=[ct.ImageType("x", (1, 3, 4, 4))],
        classifier_config=ct.ClassifierConfig([7, 8, 9]),
        compute_precision=ct.precision.FLOAT16,
        pass_pipeline=None,
    )


SOUND = {
    "relu": relu,
    "fp16-at-iOS16": lambda: relu("iOS16", types.fp16),
    "unused-input": lambda: export(lambda x, y: mb.relu(x=x), (2,), (2,)),
    "scalar-output": lambda: export(lambda x: mb.reduce_sum(x=x), (2,)),
    "empty-shape": lambda: export(lambda x: mb.reshape(x=x, shape=np.zeros(0, np.int32)), (1,)),
    "range-beside-fixed": lambda: flexible(ct.RangeDim(1, 8), (3,)),
    "ranges-with-state": lambda: flexible(ct.RangeDim(1, 8), ct.RangeDim(1, 4), state=True),
    "paired-enumerations": lambda: flexible([1, 2], [3, 4]),
    "128-shapes": lambda: flexible(list(range(1, 129)), (3,), target="iOS16"),
    "state": lambda: stateful((4,)),
    "run-time-weight": convolved,
    "widest-reflect": lambda: padded([0, 0, 2, 2, 3, 3], "reflect"),
    "widest-replicate": lambda: padded([3, 3, 4, 4], "replicate"),
    "constant-pad-anywhere": lambda: padded([9, 9, 0, 0, 0, 0], "constant"),
    "vector-times-matrix": lambda: export(lambda x, y: mb.matmul(x=x, y=y), (4,), (4, 3)),
    "branch": branch,
    "loop": loop,
    "loop-condition-of-rank-1": lambda: loop(limit=[3]),
    "loop-invariant": lambda: loop(lambda value, outer: value),
    "broadcast-select": lambda: chosen((2, 1), (2, 3), (3,)),
    "tiled-select": lambda: as_multifunction(chosen((2, 3), (2, 3), (2, 3))),
    "int32-weights": lambda: weighted(np.int32),
    "int32-table-at-iOS16": lambda: weighted(np.int32, "iOS16"),
    "rank-6-palette": palettized,
    "expanded-sum": lambda: export(lambda x: mb.expand_dims(x=mb.reduce_sum(x=x), axes=[0]), (2,)),
    "image-classifier": classifier,
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_programs_pass(name):
    assert broken_rules(Program(SOUND[name]())) == []


def written(output_and_new_state):
    def body(x, held):
        output, new = output_and_new_state(x)
        mb.coreml_update_state(state=held, value=new)
        return output

    return export(body, (4,), mb.StateTensorSpec((4,), types.fp16), dtype=types.fp16)


def normalised(x):
    return mb.batch_norm(x=x, mean=ones(2), variance=ones(2))


EXPORTED_THOUGH_BROKEN = {
    "A1 input": lambda: export(lambda x: mb.reduce_sum(x=x, axes=[0]), (2,) * 6),
    "A3 from zero": lambda: flexible(ct.RangeDim(0, 8, default=1), (3,)),
    "A4 mixed": lambda: flexible([1, 2], ct.RangeDim(1, 8)),
    "A4 fixed with state": lambda: flexible(ct.RangeDim(1, 8), (3,), state=True),
    "A6 result": lambda: export(lambda x: mb.reduce_sum(x=mb.slice_by_size(x=x, begin=[0], size=[0])), (2,)),
    "A6 constant": lambda: export(lambda x: mb.concat(values=[x, ones(0)], axis=0), (2,)),
    "A8": lambda: export(lambda x: x, (2,)),
    "A9": lambda: export(lambda x: (mb.relu(x=x),) * 2, (2,)),
    "A11 transposed": lambda: export(lambda x, w: mb.conv_transpose(x=x, weight=w), (1, 2, 8), (2, 2, 3)),
    "A12 axis": lambda: padded([1, 0, 0, 0, 0, 0], "reflect"),
    "A12 reflect width": lambda: padded([3, 0, 0, 0], "reflect"),
    "A12 replicate width": lambda: padded([0, 5], "replicate"),
    "A12 in a branch": lambda: branch(
        lambda x: mb.slice_by_size(
            x=mb.pad(x=x, pad=[0, 1, 0, 0, 0, 0], mode="replicate"), begin=[0, 0, 0], size=[2, 3, 4]
        )
    ),
    "A13": lambda: export(lambda x, y: mb.matmul(x=x, y=y), (4,), (10, 4, 3)),
    "A17 outer value": lambda: loop(lambda value, outer: outer),
    "A17 two conditions": lambda: loop(limit=[3, 4]),
    "A20": lambda: export(normalised, (1, 2, 3, 3, 3)),
    "A21": lambda: export(lambda x: mb.linear(x=x, weight=ones(2, 3, dtype=np.int32)), (1, 3), dtype=types.int32),
    "A22 dim": lambda: as_multifunction(chosen((2, 1), (2, 3), (2, 3))),
    "A22 rank": lambda: as_multifunction(chosen((2, 3), (2, 3), (3,))),
    "A23": lambda: written(lambda x: (x := mb.relu(x=x), x)),
    "A23 through a cast": lambda: written(lambda x: (x := mb.cast(x=x, dtype="fp32"), mb.cast(x=x, dtype="fp16"))),
    "A24": lambda: written(lambda x: (mb.relu(x=x), mb.const(val=ones(4, dtype=np.float16)))),
    "A25": lambda: export(lambda x: mb.expand_dims(x=mb.mul(x=mb.reduce_sum(x=x), y=2.0), axes=[0]), (2,)),
    "A26": lambda: export(lambda x: mb.gather(x=x, indices=mb.cast(x=mb.reduce_min(x=x), dtype="int32")), (2,) * 5),
    "A29": lambda: export(lambda x: mb.layer_norm(x=x, axes=[0, -1]), (2, 3, 4)),
}


@pytest.mark.parametrize("name", EXPORTED_THOUGH_BROKEN)
def test_finds_what_coremltools_lets_through(name):
    assert {finding.rule for finding in broken_rules(Program(EXPORTED_THOUGH_BROKEN[name]()))} == {name.split()[0]}


def rename_output(spec, name):
    find(spec, "relu").outputs[0].name = block(spec).outputs[0] = spec.description.output[0].name = name


def bind(spec, op_type, parameter, name):
    find(spec, op_type).inputs[parameter].arguments[0].name = name


def constant(spec, op_type, parameter):
    name = find(spec, op_type).inputs[parameter].arguments[0].name
    return next(op for op in block(spec).operations if op.outputs[0].name == name).attributes["val"]


def retarget(spec, version):
    code = MIL_pb2.Block()
    code.CopyFrom(block(spec))
    main(spec).block_specializations.clear()
    main(spec).opset, spec.specificationVersion = f"CoreML{version - 1}", version
    main(spec).block_specializations[main(spec).opset].CopyFrom(code)


def array(spec):
    return spec.description.input[0].type.multiArrayType


def ranged():
    return flexible(ct.RangeDim(1, 8), (3,))


def enumerated():
    return flexible([1, 2], [3, 4])


def constant_result():
    spec = export(lambda x: mb.relu(x=ones(2)), (2,))
    block(spec).operations.remove(find(spec, "identity"))
    return spec


# coremltools refuses these or mends them, so each is a sound program and a change to its protobuf.
DAMAGED = {
    "A1 result": (relu, lambda s: retype(find(s, "relu").outputs[0], shape=(1,) * 6)),
    "A2 bool": (relu, lambda s: retype(find(s, "relu").outputs[0], dtype=MIL_pb2.BOOL)),
    "A2 int8": (relu, lambda s: retype(main(s).inputs[0], dtype=MIL_pb2.INT8)),
    "A2 fp16": (lambda: relu(dtype=types.fp16), lambda s: retarget(s, 6)),
    "A3 unbounded": (ranged, lambda s: setattr(array(s).shapeRange.sizeRanges[0], "upperBound", -1)),
    "A3 undeclared": (ranged, lambda s: array(s).ClearField("shapeRange")),
    "A4 count": (SOUND["128-shapes"], lambda s: array(s).enumeratedShapes.shapes.add(shape=[200])),
    "A4 unpaired": (enumerated, lambda s: array(s).enumeratedShapes.shapes.add(shape=[9])),
    "A4 before iOS18": (enumerated, lambda s: retarget(s, 8)),
    "A5": (relu, lambda s: retype(main(s).inputs[0], shape=())),
    "A6 input": (relu, lambda s: retype(main(s).inputs[0], shape=(0, 3))),
    "A7 character": (relu, lambda s: rename_output(s, "a.b")),
    "A7 newline": (relu, lambda s: rename_output(s, "a\n")),
    "A7 reserved": (relu, lambda s: rename_output(s, "uint8")),
    "A7 twice": (relu, lambda s: rename_output(s, "x")),
    "A7 undefined": (weighted, lambda s: bind(s, "add", "y", "missing")),
    "A10": (SOUND["state"], lambda s: retype(main(s).inputs[1], dtype=MIL_pb2.FLOAT32)),
    "A11 bias": (convolved, lambda s: bind(s, "conv", "bias", "b")),
    "A11 dilated": (convolved, lambda s: constant(s, "conv", "dilations").immediateValue.tensor.ints.values.append(2)),
    "A12 integers": (SOUND["widest-reflect"], lambda s: retype(main(s).inputs[0], dtype=MIL_pb2.INT32)),
    "A14 huge": (weighted, lambda s: retype(constant(s, "add", "y"), shape=(2**29,))),
    "A14 integers": (SOUND["int32-weights"], lambda s: retarget(s, 8)),
    "A15": (constant_result, lambda s: (main(s).ClearField("inputs"), s.description.ClearField("input"))),
    "A16": (constant_result, lambda s: None),
    "A17 predicate": (branch, lambda s: retype(find(s, "greater").outputs[0], shape=(1,))),
    "A17 branches": (branch, lambda s: retype(find(s, "cond").blocks[0].operations[-1].outputs[0], shape=(2, 3, 5))),
    "A17 rank": (loop, lambda s: retype(find(s, "while_loop").blocks[1].operations[-1].outputs[0], shape=(2, 1))),
    "A18 version": (relu, lambda s: setattr(s, "specificationVersion", 8)),
    "A18 op": (palettized, lambda s: (retarget(s, 8), setattr(find(s, "conv"), "type", "slice_update"))),
    "A18 multifunction": (lambda: relu("iOS17"), as_multifunction),
    "A32": (enumerated, lambda s: array(s).enumeratedShapes.shapes[1].CopyFrom(array(s).enumeratedShapes.shapes[0])),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_finds_damage(name):
    make, damage = DAMAGED[name]
    spec = make()
    damage(spec)
    assert {finding.rule for finding in broken_rules(Program(spec))} == {name.split()[0]}


def test_weights_must_all_be_there_but_may_exceed_two_gib():
    spec = weighted()
    assert [finding.rule for finding in broken_rules(Program(spec), 399)] == ["A14"]
    assert broken_rules(Program(spec), 400) == broken_rules(Program(spec), 2**33) == []


def test_every_function_is_checked():
    spec, other = as_multifunction(relu()), EXPORTED_THOUGH_BROKEN["A20"]()
    spec.mlProgram.functions["other"].CopyFrom(main(other))
    spec.description.functions.add(name="other", input=other.description.input, output=other.description.output)
    assert [finding.rule for finding in broken_rules(Program(spec))] == ["A20"]


@pytest.mark.parametrize(("others", "source"), [("act__{}", "block__2_norm"), ("act_{}", "block__2_norm__3")])
def test_source_loses_the_suffix_only_in_our_own_packages(others, source):
    def body(x):
        for k in range(2):
            x = mb.relu(x=x, name=others.format(k))
        return mb.batch_norm(x=x, mean=ones(2), variance=ones(2), name="block__2_norm__3")

    assert [finding.source for finding in broken_rules(Program(export(body, (1, 2, 3, 3, 3))))] == [source]


def test_finding_reads_as_a_sentence():
    assert str(Finding("A6", "it is empty", "slice")) == "'slice': it is empty (rule A6)"
