"""For each rule of the model, a kernel that keeps it, and breaks it when `bug` is true."""

from ascend_backend.model.samples.kernels import Kernel

#: Pairs of what the message must match, and the kernel.
BUGS = []


def plant(message, body, setting="vector", blocks=1):
    BUGS.append((message, Kernel(body, setting, blocks)))


def unless_bug(statement):
    return f"if (!bug) {{ {statement}; }}"


def byte(expression):
    return f"uint8_t({expression})"


def short(expression):
    return f"uint16_t({expression})"


BLOCK = "{1, 32, 0, 0, 0}"
VECIN = "TQue<TPosition::VECIN, 1> queue; pipe.InitBuffer(queue, 2, 32);"
TAKE = "auto t = queue.AllocTensor<float>();"
TAKE_TWO = f"{TAKE} auto u = queue.AllocTensor<float>();"
FREE_TWO = "queue.FreeTensor(t); queue.FreeTensor(u);"
SPARE = "[[maybe_unused]] auto t = Scratch<TPosition::VECIN>(pipe, 8192);"
BARRIER = "PipeBarrier<PIPE_V>()"
BITS = "As<uint8_t>(z)"
SCALAR_MODE = "SELMODE::VSEL_TENSOR_SCALAR_MODE"

plant("device assert", "if (bug) { Trap(); }")
plant("device assert", "struct Last { bool bug; ~Last() { if (bug) { Trap(); } } } last{bug};")

# Alignment and bounds.
plant("Add: the source.* not 32-byte aligned", "Add(z, x[bug ? 4 : 8], y, 64);")
plant("Add: the target.* not 32-byte aligned", "Add(z[bug ? 4 : 8], x, y, 64);")
plant("Add: the source is out of bounds", "Add(z, x[8], y, 2040 + bug);")
plant("Duplicate: the target is out of bounds", "Duplicate(z, 1.0f, 64, 32, 1, 8 + bug);")
plant("Mul: the source is out", f"Mul(z, x, y, 64, 1, {{1, {byte('36 + bug')}, 1, 8, 8, 8}});")
plant(
    "GetValue: the source is out of bounds",
    "SetAndWait<HardEvent::MTE2_S>(); x.GetValue(2047 + bug);",
)
plant("Brcb: the target is out of bounds", "Brcb(z, x, 32 + bug, {1, 8});")
plant("WholeReduceMax.* not 8-byte aligned", "WholeReduceMax(z[2 - bug], x, 64, 1, 1, 1, 8);")
plant("BlockReduceMax.* not 32-byte aligned", "BlockReduceMax(z[8 - bug], x, 1, 64, 1, 1, 8);")
plant("TBuf::Get", "TBuf<> buffer; pipe.InitBuffer(buffer, 32); buffer.Get<float>(8 + bug);")
plant("no memory from InitBuffer", "Abs(z, bug ? LocalTensor<float>() : x, 8);")
plant(
    "out of bounds.* global tensor",
    f"""{SPARE} in.SetGlobalBuffer((float*)given.x, 10);
    DataCopyPad(t, in[2 + bug], {BLOCK}, {{}});""",
)
plant("no address", f"{SPARE} DataCopyPad(t, bug ? GlobalTensor<float>() : in, {BLOCK}, {{}});")
plant("not 4-byte aligned", "InGlobal<float>(given.x + 4 - bug).GetValue(0);")

# Memory and queues.
for position, size, name in [
    ("VECCALC", "192 * 1024", "the unified buffer"),
    ("B1", "512 * 1024 - 128", "L1"),
    ("A2", "64 * 1024", "L0A"),
    ("B2", "64 * 1024", "L0B"),
    ("CO1", "128 * 1024", "L0C"),
]:
    scratch = f"Scratch<TPosition::{position}>"
    plant(
        f"buffers total .* {name} holds",
        f"{scratch}(pipe, {size} - 1024); {scratch}(pipe, 1024 + bug);",
        "empty vector" if position == "VECCALC" else "empty cube",
    )
plant("cannot be empty", "Scratch<TPosition::VECCALC>(pipe, !bug);")
plant(
    "at most 64 buffers",
    "for (int i = 0; i < 61 + bug; ++i) { Scratch<TPosition::VECCALC>(pipe, 32); }",
)
plant("event IDs for 8", "TQue<TPosition::VECIN, 1> queue; pipe.InitBuffer(queue, 6 + bug, 32);")
plant(
    "M_MTE1 .* all 8 event IDs are in use",
    """TQue<TPosition::A2, 1> queue;
    pipe.InitBuffer(queue, 5 + bug, 512);
    for (int i = 0; i < 6; ++i) { auto t = queue.AllocTensor<half>(); queue.FreeTensor(t); }""",
    "empty cube",
)
plant("only one TPipe", "if (bug) { TPipe second; }")
plant(
    "full at its depth of 1",
    f"""{VECIN} {TAKE_TWO} queue.EnQue(t); {unless_bug("queue.DeQue<float>()")}
    queue.EnQue(u); queue.DeQue<float>(); {FREE_TWO}""",
)
plant(
    "queue is empty",
    f"{VECIN} {TAKE} {unless_bug('queue.EnQue(t)')} queue.DeQue<float>(); queue.FreeTensor(t);",
)
plant(
    "would hang.* FreeTensor missing",
    f"{VECIN} for (int i = 0; i < 3; ++i) {{ {TAKE} {unless_bug('queue.FreeTensor(t)')} }}",
)
plant("still held at the end", f"{VECIN} {TAKE} {unless_bug('queue.FreeTensor(t)')}")
plant("already free", f"{VECIN} {TAKE} queue.FreeTensor(t); if (bug) {{ queue.FreeTensor(t); }}")
plant("not from this queue", f"{VECIN} {TAKE} queue.FreeTensor(bug ? x : t);")
plant(
    "still in the queue",
    f"{VECIN} {TAKE} queue.EnQue(t); {unless_bug('queue.DeQue<float>()')} queue.FreeTensor(t);",
)
plant("used after FreeTensor", f"{VECIN} {TAKE} queue.FreeTensor(t); Abs(z, bug ? t : x, 8);")

# The limits of vector instructions.
plant("the mask is 65", "Add(z, x, y, 64 + bug, 1, {});")
plant("the mask is 0", "Abs(z, x, 1 - bug, 1, {});")
plant("the mask is 65", "Cast(As<half>(z), x, RoundMode::CAST_RINT, 64 + bug, 1, {});")
plant("repeats is 256", "Add(z, x, y, 64, 255 + bug, {1, 1, 1, 0, 0, 0});")
plant("repeats is 256", "WholeReduceSum(z, x, 64, 255 + bug, 1, 1, 0);")
plant("the count is 0", "Abs(z, x, 1 - bug);")
plant("repeat stride is 256", "Duplicate(z, 1.0f, 64, 1, 1, 255 + bug);")
plant("srcRepeatSize is 4096", f"Copy(z, x, 64, 1, {{1, 1, 8, {short('4095 + bug')}}});")
plant("srcRepStride is -1", "WholeReduceSum(z, x, 64, 1, 1, 1, -bug);")
plant("the shift is 33", "ShiftLeft(As<int32_t>(z), As<int32_t>(x), 32 + bug, 8);")
plant("no multiple of 256 bytes", f"Compare({BITS}, x, y, CMPMODE::LT, bug ? 96 : 128);")
plant(
    "only with EQ",
    f"CompareScalar({BITS}, As<int32_t>(x), 0, bug ? CMPMODE::LT : CMPMODE::EQ, 64);",
)
plant(
    "Select needs the last 8 KiB",
    f"""Scratch<TPosition::VECCALC>(pipe, (184 - 24) * 1024 + bug);
    Select(z, As<uint8_t>(y), x, 0.0f, {SCALAR_MODE}, 64);""",
)
plant(
    "mode does not match",
    f"Select(z, As<uint8_t>(y), x, x, bug ? {SCALAR_MODE} : SELMODE::VSEL_TENSOR_TENSOR_MODE, 64);",
)
plant("emits nothing", "Cast(z, x, bug ? RoundMode::CAST_NONE : RoundMode::CAST_RINT, 8);")
for target, source, right, wrong in [
    ("bfloat16_t", "float", "RINT", "NONE"),
    ("bfloat16_t", "float", "RINT", "ODD"),
    ("int32_t", "float", "RINT", "NONE"),
    ("float", "int64_t", "RINT", "NONE"),
    ("float", "half", "NONE", "RINT"),
    ("int32_t", "int64_t", "NONE", "RINT"),
]:
    mode = f"bug ? RoundMode::CAST_{wrong} : RoundMode::CAST_{right}"
    plant(f"no CAST_{wrong}", f"Cast(As<{target}>(z), As<{source}>(x), {mode}, 8);")
plant("Gather: offsets count bytes", "Gather(z, x, As<uint32_t>(y), 4 - bug, 8);")
plant("Gather: the source is out", "Gather(z, x, As<uint32_t>(y), 8188 + 4 * bug, 8);")
plant(
    "Gather: the count is 16384",
    f"""auto t = Scratch<TPosition::VECCALC>(pipe, 65536); Duplicate(t, 0.0f, 16384); {BARRIER};
    Gather(t, x, As<uint32_t>(t), 0, 16383 + bug);""",
)
plant(
    "the pattern is 8",
    f"uint64_t kept; GatherMask(z, x, {byte('7 + bug')}, false, 0, {{1, 1, 8, 0}}, kept);",
)

# Overlapping operands.
plant("overlap in part", "Add(x[bug ? 8 : 0], x, y, 64);")
plant("overlap in part", "Cast(x, As<half>(x[bug ? 0 : 64]), RoundMode::CAST_NONE, 64);")
plant("overlap in part", "Abs(x, x[bug ? 16 : 8], 64, 1, {2, 2, 16, 16});")
plant("an earlier repeat wrote", "Abs(x[bug ? 64 : 0], x[bug ? 0 : 64], 128);")
plant("an earlier repeat wrote", "Add(x, bug ? x : y, bug ? y : x, 64, 2, {1, 1, 1, 0, 0, 0});")
plant("an earlier repeat wrote", "Div(x, y, x, 64, 1 + bug, {1, 1, 1, 0, 8, 0});")
plant("an earlier repeat wrote", "MulAddDst(z, x, y, 64, 1 + bug, {1, 1, 1, 0, 8, 8});")
plant("Brcb: .* overlap", "Brcb(x, x[bug ? 56 : 64], 1, {1, 8});")
plant("Copy: .* overlap", "Copy(x, x[bug ? 0 : 64], 64, 1, {1, 1, 8, 8});")
plant("DataCopy: .* overlap", "DataCopy(x, x[bug ? 56 : 64], 64);")
plant("Compare: .* overlap", "Compare(As<uint8_t>(bug ? x : z), x, y, CMPMODE::LT, 64);")
plant("Select: .* overlap", f"Select(bug ? y : x, As<uint8_t>(y), x, 0.0f, {SCALAR_MODE}, 64);")
plant("Gather: .* overlap", "Gather(bug ? x : z, x, As<uint32_t>(y), 0, 8);")
plant(
    "GatherMask: .* overlap",
    "uint64_t kept; GatherMask(bug ? x : z, x, 1, false, 0, {1, 1, 8, 0}, kept);",
)
plant("WholeReduceSum: .* overlap", "WholeReduceSum(x[64 - bug], x, 64, 1, 1, 1, 8);")
plant("BlockReduceMax: .* overlap", "BlockReduceMax(x[bug ? 64 : 0], x, 2, 64, 1, 1, 8);")

# Copies.
plant(
    "must be at VECIN or VECOUT",
    f"""{SPARE} auto u = Scratch<TPosition::VECCALC>(pipe, 32);
    DataCopyPad(bug ? u : t, in, {BLOCK}, {{}});""",
)
plant("source.* not 32-byte aligned", f"{SPARE} DataCopyPad(out[2048], t[8 - bug], {BLOCK});")
plant("blockCount is 0", f"{SPARE} DataCopyPad(t, in, {{{short('!bug')}, 32, 0, 0, 0}}, {{}});")
plant(
    "blockCount is 4096",
    f"""auto t = Scratch<TPosition::VECIN, uint8_t>(pipe, 4096 * 32);
    DataCopyPad(t, InGlobal<uint8_t>(given.x), {{{short("4095 + bug")}, 1, 0, 0, 0}}, {{}});""",
)
plant("blockLen is 0", f"{SPARE} DataCopyPad(t, in, {{1, bug ? 0u : 4u, 0, 0, 0}}, {{}});")
plant("blockLen counts bytes", f"{SPARE} DataCopyPad(t, in, {{1, bug ? 5u : 20u, 0, 0, 0}}, {{}});")
plant(
    "target is out of bounds",  # The gap on the local side counts blocks, not bytes.
    f"{SPARE} DataCopyPad(t, in, {{16, 32, 0, bug ? 32u : 1u, 0}}, {{}});",
)
plant(
    "right padding in bytes is 36",
    f"{SPARE} DataCopyPad(t, in, {BLOCK}, {{true, 0, {byte('8 + bug')}, 0.0f}});",
)
plant(
    "left padding in bytes is 36",
    f"{SPARE} DataCopyPad(t, in, {BLOCK}, {{true, {byte('8 + bug')}, 0, 0.0f}});",
)
plant(
    "padded only with 0",
    f"""{SPARE}
    DataCopyPad(As<int64_t>(t), InGlobal<int64_t>(given.x), {BLOCK}, {{true, 0, 1, given.bug}});""",
)
plant("the rest would be dropped", "DataCopy(z, x, 8 + bug);")

# Synchronisation.
LOAD = f"DataCopyPad(t, in, {BLOCK}, {{}});"
STORE = f"DataCopyPad(out[2048], t, {BLOCK});"
for hazard, earlier, event, later in [
    ("read after write", LOAD, "MTE2_V", "Abs(z, t, 8);"),
    ("write after write", LOAD, "MTE2_V", "Abs(t, x, 8);"),
    ("write after read", "Abs(z, t, 8);", "V_MTE2", LOAD),
    ("read after write", "Abs(t, x, 8);", "V_MTE3", STORE),
    ("write after read", STORE, "MTE3_V", "Abs(t, x, 8);"),
    ("read after write", LOAD, "MTE2_MTE3", STORE),
    ("write after read", STORE, "MTE3_MTE2", LOAD),
    ("read after write", "Abs(t, x, 8);", "V_S", "t.GetValue(7);"),
    ("read after write", "t.SetValue(7, 1.0f);", "S_V", "Abs(z, t, 8);"),
    ("write after read", "Abs(z, t, 8);", "V_S", "CreateVecIndex(t, 0.0f, 64);"),
    ("read after write", STORE, "MTE3_MTE2", f"DataCopyPad(t[8], out[2055], {BLOCK}, {{}});"),
]:
    order = unless_bug(f"SetAndWait<HardEvent::{event}>()")
    plant(f"{hazard}.* no {event} synchronisation", f"{SPARE} {earlier} {order} {later}")
for hazard, earlier, pipe, later in [
    ("read after write", "Abs(t, x, 8);", "V", "Abs(z, t, 8);"),
    ("write after read", "Abs(z, t, 8);", "V", "Abs(t, x, 8);"),
    ("write after write", "Abs(z, x, 8);", "V", "Abs(z, y, 8);"),
    ("read after write", "DataCopy(t, x, 8);", "V", "Abs(z, t, 8);"),
    ("write after write", LOAD, "MTE2", LOAD),
    ("write after write", STORE, "MTE3", STORE),
]:
    order = unless_bug(f"PipeBarrier<PIPE_{pipe}>()")
    plant(f"{hazard}.* no PipeBarrier<PIPE_{pipe}>", f"{SPARE} {earlier} {order} {later}")
plant(
    "no MTE2_V", f"{SPARE} {LOAD} {BARRIER}; {unless_bug('PipeBarrier<PIPE_ALL>()')} Abs(z, t, 8);"
)
plant("no PipeBarrier<PIPE_V>", "Abs(z, x, 64, 2, {2, 1, 16, 8}); Abs(y, z[bug ? 16 : 8], 8);")
plant(
    "no MTE2_V",  # A flag covers only what came before it was set.
    f"""{SPARE} const auto id = pipe.FetchEventID<HardEvent::MTE2_V>();
    if (!bug) {{ {LOAD} }} SetFlag<HardEvent::MTE2_V>(id); if (bug) {{ {LOAD} }}
    WaitFlag<HardEvent::MTE2_V>(id); Abs(z, t, 8);""",
)
plant(
    "no MTE2_MTE3",  # Order passes along a chain of flags.
    f"""{SPARE} {LOAD} {unless_bug("SetAndWait<HardEvent::MTE2_V>()")}
    SetAndWait<HardEvent::V_MTE3>(); {STORE}""",
)
plant(
    "no MTE2_V",  # Nothing is issued while the scalar pipe waits.
    f"{SPARE} {LOAD} {unless_bug('SetAndWait<HardEvent::MTE2_S>()')} Abs(z, t, 8);",
)
plant(
    "no MTE2_V",  # This queue orders the two copies, and not the vector pipe.
    f"""TQueBind<TPosition::VECIN, TPosition::VECOUT, 1> queue; pipe.InitBuffer(queue, 1, 32);
    {TAKE} {LOAD} queue.EnQue(t); t = queue.DeQue<float>();
    if (bug) {{ Abs(z, t, 8); }} {STORE} queue.FreeTensor(t);""",
)
FLAG = "const auto id = pipe.FetchEventID(HardEvent::S_V);"
SET = "SetFlag<HardEvent::S_V>(id)"
WAIT = "WaitFlag<HardEvent::S_V>(id)"
plant("awaited but not set", f"{FLAG} {unless_bug(SET)} {WAIT};")
plant("never awaited", f"{FLAG} {SET}; {unless_bug(WAIT)}")
plant("set twice", f"{FLAG} {SET}; {unless_bug(WAIT)} {SET}; {WAIT};")
plant("event ID is 8", f"const int id = 7 + bug; {SET}; {WAIT};")
plant(
    "writes global bytes that block 0 writes",
    f"{SPARE} DataCopyPad(out[GetBlockIdx() * (8 - bug)], t, {BLOCK});",
    "empty vector",
    blocks=2,
)
plant(
    "reads global bytes that block 0 writes",
    f"""{SPARE} if (GetBlockIdx() == 0) {{ {STORE} }} else {{ out.GetValue(2056 - bug); }}""",
    "empty vector",
    blocks=2,
)

# Scalar loops.
plant("64 scalar accesses in a row", "for (int i = 0; i < 64 + bug; ++i) { in.GetValue(i); }")
plant(
    "scalar accesses for only",
    """for (int row = 0; row < 100; ++row) {
      for (int i = 0; i < (bug ? 32 : 4); ++i) { in.GetValue(i); }
      Abs(z[8 * row], x, 8);
    }""",
)

# The cube core.
STAGE = "DataCopy(staged, InGlobal<half>(given.x), Nd2NzParams{1, 16, 16, 0, 16, 16, 1, 0});"
FRACTAL = "LoadData2DParams{0, 1, 1, 0, 0, false, 0}"
MMAD = "Mmad(c, a, b, {16, 16, 16, 0, false, true});"
FIXPIPE = "Fixpipe(out, c, {16, 16, 16, 16, false});"
plant("needs a vector core", "if (bug) { Abs(c, c, 8); }", "cube")
plant("needs a vector core", "if (bug) { Scratch<TPosition::VECIN>(pipe, 32); }", "cube")
plant("needs a vector core", "if (bug) { SetAndWait<HardEvent::MTE2_V>(); }", "cube")
plant("needs a cube core", "if (bug) { Mmad(z, x, y, {16, 16, 16, 0, false, true}); }")
plant("needs a cube core", "if (bug) { Scratch<TPosition::A1>(pipe, 32); }")
for earlier, event, later in [
    (STAGE, "MTE2_MTE1", f"LoadData(a, staged, {FRACTAL});"),
    (f"LoadData(a, staged, {FRACTAL});", "MTE1_M", MMAD),
    (MMAD, "M_MTE1", f"LoadData(a, staged, {FRACTAL});"),
    (MMAD, "M_FIX", FIXPIPE),
    (FIXPIPE, "FIX_M", MMAD),
]:
    plant(
        f"no {event}",
        f"{earlier} {unless_bug(f'SetAndWait<HardEvent::{event}>()')} {later}",
        "cube",
    )
plant(
    "no PipeBarrier<PIPE_M>",
    f"""const MmadParams shape{{16, {short("bug ? 144 : 160")}, 16, 0, false, false}};
    Mmad(c, a, b, shape); Mmad(c, a, b, shape);""",
    "cube",
)
plant("must be in L0A", "Mmad(c, bug ? b : a, b, {16, 16, 16, 0, false, true});", "cube")
plant("must be in L0A", f"LoadData(bug ? b : a, staged, {FRACTAL});", "cube")
plant("not 512-byte aligned", f"LoadData(a[bug ? 128 : 256], staged, {FRACTAL});", "cube")
plant("not 1024-byte aligned", "Mmad(c[256 >> bug], a, b, {16, 16, 16, 0, false, true});", "cube")
for message, shape in [
    ("Mmad: the source is out of bounds", f"16, 16, {short('256 + bug')}, 0, false"),
    ("k is 4096", f"0, 16, {short('4095 + bug')}, 0, false"),
    ("nor the bias table", "16, 16, 16, 0, bug"),
]:
    plant(message, f"Mmad(c, a, b, {{{shape}, true}});", "cube")
plant(
    "repeatTimes is 0",
    f"LoadData(a, staged, LoadData2DParams{{0, {byte('!bug')}, 1, 0, 0, false, 0}});",
    "cube",
)
plant(
    "transposes only 16-bit",
    """LoadData(a.ReinterpretCast<float>(), staged.ReinterpretCast<float>(),
             LoadData2DParams{0, 1, 1, 0, 0, bug, 0});""",
    "cube",
)
plant("srcDValue is 0", STAGE.replace("0, 16, 16, 1", f"0, {short('!bug')}, 16, 1"), "cube")
plant("nSize is 0", f"Fixpipe(out, c, {{{short('!bug')}, 16, 16, 16, false}});", "cube")
plant(
    "quantPre does not match",
    """FixpipeParamsV220 shape{16, 16, 16, 16, false};
    shape.quantPre = bug ? QuantMode_t::NoQuant : QuantMode_t::F322F16;
    Fixpipe(InGlobal<half>(given.z), c, shape);""",
    "cube",
)
plant("whole fp32", "SetHF32Mode(bug);", "cube")
