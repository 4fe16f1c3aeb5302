"""Translate the PTX that Triton emits for sm_80 into C, one resumable function per thread."""

import re

FLOATS = ("f32", "f64", "f16", "bf16")
TYPE = re.compile(r"(?:[usb](?:8|16|32|64)|b?f16(?:x2)?|f32|f64|pred)$")
COMPARE = {
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "lo": "<",
    "ls": "<=",
    "hi": ">",
    "hs": ">=",
}
LOGIC = {"and": "&", "or": "|", "xor": "^"}
ROUNDING = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}
TO_INTEGER = {"rni": "nearbyint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
FLOAT_OPS = {
    "add": "{0}+{1}",
    "sub": "{0}-{1}",
    "mul": "{0}*{1}",
    "div": "{0}/{1}",
    "neg": "-{0}",
    "fma": "fma{f}({0},{1},{2})",
    "abs": "fabs{f}({0})",
    "min": "fmin{f}({0},{1})",
    "max": "fmax{f}({0},{1})",
    "sqrt": "sqrt{f}({0})",
    "rsqrt": "1/sqrt({0})",
    "rcp": "1/{0}",
    "ex2": "exp2({0})",
    "lg2": "log2({0})",
    "sin": "sin({0})",
    "cos": "cos({0})",
    "tanh": "tanh({0})",
    "copysign": "copysign({1},{0})",
}
INTEGER_OPS = {
    "add": "(u64){0}+{1}",
    "sub": "(u64){0}-{1}",
    "neg": "-(u64){0}",
    "not": "~{0}",
    "div": "({1}?{0}/{1}:-1)",
    "rem": "({1}?{0}%{1}:-1)",
    "abs": "({0}<0?-{0}:{0})",
    "min": "({0}<{1}?{0}:{1})",
    "max": "({0}>{1}?{0}:{1})",
    "and": "{0}&{1}",
    "or": "{0}|{1}",
    "xor": "{0}^{1}",
    "popc": "__builtin_popcountll({0})",
    "prmt": "prmt({0},{1},{2})",
}
SPECIAL = {
    "%tid.x": "t->tid",
    "%tid.y": "0",
    "%tid.z": "0",
    "%ntid.x": "THREADS",
    "%laneid": "(t->tid&31)",
    "%warpid": "(t->tid/32)",
    "global_smem": "0",
}
SPECIAL |= {f"%{name}.{axis}": f"{name}[{i}]" for name in ("ctaid", "nctaid") for i, axis in enumerate("xyz")}


class Unsupported(NotImplementedError):
    """The kernel uses PTX that the simulator does not model."""


def bits(kind: str) -> int:
    return 32 if kind.endswith("x2") else 8 if kind == "pred" else int(re.sub(r"\D", "", kind))


def split_operands(text: str) -> list[str]:
    return [part.strip() for part in re.findall(r"\s*(\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,]+)", text)]


def elements(operand: str) -> list[str]:
    return [part.strip() for part in operand.strip("{}() ").split(",") if part.strip()]


class Translator:
    def __init__(self, ptx: str) -> None:
        ptx = re.sub(r"//.*|\.(?:loc|file|pragma)\s.*", "", ptx.split("\t.section")[0])
        self.threads = int(re.search(r"\.(?:reqntid|maxntid)\s+(\d+)", ptx)[1])
        header = r"\.(entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)\s*\(([^)]*)\)[^{;]*\{"
        found = list(re.finditer(header, ptx))
        self.functions = {m[2]: re.findall(r"([\w$]+)\s*(?:,|$)", m[3]) for m in found}
        self.registers: dict[tuple[str, str], int] = {}
        self.resume_points = 0
        self.lines: list[str] = []
        for match in sorted(found, key=lambda m: m[1] != "entry"):
            self.scope, self.is_entry = match[2], match[1] == "entry"
            if self.is_entry:
                self.parameter_count = len(self.functions[self.scope])
            self.lines.append(f"{self.label('')}:;")
            depth, end = 1, match.end()
            while depth:
                depth += {"{": 1, "}": -1}.get(ptx[end], 0)
                end += 1
            for statement in ptx[match.end() : end - 1].split(";"):
                self.statement(" ".join(statement.split()))

    def source(self) -> str:
        return (
            f"#define NREG {len(self.registers) + 1}\n#define THREADS {self.threads}\n"
            '#include "runtime.h"\nstatic int resume(Thread *t) {\nu64 *r = t->r;\n'
            "again: switch (t->pc) { case 0:\n" + "\n".join(self.lines) + "\n} return DONE; }\n"
        )

    def label(self, name: str, scope: str | None = None) -> str:
        return re.sub(r"\W", "_", f"L_{scope or self.scope}_{name}")

    def register(self, name: str, scope: str | None = None) -> str:
        return f"r[{self.registers.setdefault((scope or self.scope, name), len(self.registers))}]"

    def raw(self, operand: str) -> str:
        if operand.startswith("!"):
            return f"!{self.raw(operand[1:])}"
        if operand in SPECIAL:
            return SPECIAL[operand]
        if operand.startswith("global_smem+"):
            return operand.split("+")[1]
        if operand.startswith("__local_depot"):
            return "0"
        if re.match(r"0[fd][0-9A-Fa-f]{8,}$", operand):
            return f"0x{operand[2:]}ull"
        if re.match(r"-?\d", operand):
            return f"{int(operand.rstrip('U'), 0) % 2**64}ull"
        if self.is_entry and operand in self.functions[self.scope]:
            return f"params[{self.functions[self.scope].index(operand)}]"
        return self.register(operand)

    def value(self, operand: str, kind: str, flush: bool = False) -> str:
        raw = self.raw(operand)
        if kind in FLOATS:
            return f"ftz(f32({raw}))" if flush and kind == "f32" else f"{kind}({raw})"
        return f"({raw}!=0)" if kind == "pred" else f"(({kind.replace('b', 'u')}){raw})"

    def assign(self, target: str, kind: str, expression: str) -> str:
        if kind in FLOATS:
            return f"{self.register(target)}=of_{kind}({expression});"
        cast = "(u8)1&" if kind == "pred" else f"(u{bits(kind)})"
        return f"{self.register(target)}={cast}({expression});"

    def address(self, operand: str) -> str:
        return "+".join(self.raw(part.strip()) for part in operand.strip("[] ").split("+"))

    def pause(self, state: str) -> str:
        self.resume_points += 1
        return f"t->pc={self.resume_points}; return {state}; case {self.resume_points}:;"

    def statement(self, text: str) -> None:
        while match := re.match(r"[{} ]+|([\w$]+):(?!:)", text):
            if match[1]:
                self.lines.append(f"{self.label(match[1])}:;")
            text = text[match.end() :]
        if not text or text.startswith("."):
            return
        guard, opcode, rest = re.match(r"(?:@(\S+) )?([\w.:]+) ?(.*)", text).groups()
        name, *flags = opcode.split(".")
        kinds = [flag for flag in flags if TYPE.match(flag)]
        code = getattr(self, f"op_{name}", self.arithmetic)(name, flags, kinds, split_operands(rest))
        if code is None:
            raise Unsupported(f"ptxsim does not model `{text}`")
        if mode := next((ROUNDING[flag] for flag in flags if flag in ROUNDING), None):
            fence = 'asm volatile("":::"memory");'
            code = f"fesetround({mode});{fence}{code}{fence}fesetround(FE_TONEAREST);"
        self.lines.append(f"if({self.raw(guard)}){{{code}}}" if guard else f"{{{code}}}")

    def arithmetic(self, name, flags, kinds, operands):
        if not kinds or "cc" in flags:
            return None
        kind, (target, *sources) = kinds[0], operands
        if kind.endswith("x2") and name in FLOAT_OPS:
            half = kind[:-2]
            low, high = (
                FLOAT_OPS[name].format(*(f"{half}({self.raw(s)}>>{shift})" for s in sources), f="f")
                for shift in (0, 16)
            )
            return self.assign(target, "b32", f"of_{half}({low})|of_{half}({high})<<16")
        values = [self.value(source, kind, "ftz" in flags) for source in sources]
        if kind in FLOATS:
            if name not in FLOAT_OPS:
                return None
            result = FLOAT_OPS[name].format(*values, f="" if kind == "f64" else "f")
            if "NaN" in flags:
                result = f"(isnan({values[0]})||isnan({values[1]})?NAN:{result})"
            if "sat" in flags:
                result = f"fmin(fmax({result},0),1)"
            return self.assign(target, kind, f"ftz({result})" if "ftz" in flags and kind == "f32" else result)
        width = bits(kind)
        if name in ("mul", "mad"):
            wide = "__int128" if kind[0] == "s" else "unsigned __int128"
            result = f"(u64)(({wide}){values[0]}*{values[1]}>>{width if 'hi' in flags else 0})"
            kind = f"{kind[0]}{2 * width}" if "wide" in flags else kind
            return self.assign(target, kind, result + (f"+{self.raw(sources[2])}" if name == "mad" else ""))
        if name in ("shl", "shr"):
            by = self.value(sources[1], "u32")
            full = f"({values[0]}<0?-1:0)" if name == "shr" and kind[0] == "s" else "0"
            shifted = f"(u64){values[0]}<<{by}" if name == "shl" else f"{values[0]}>>{by}"
            return self.assign(target, kind, f"{by}>={width}?{full}:{shifted}")
        if name == "shf":
            by = f"({values[2]}&31)" if "wrap" in flags else f"({values[2]}>32?32:{values[2]})"
            both = f"((u64){values[1]}<<32|{values[0]})"
            return self.assign(target, kind, f"{both}<<{by}>>32" if "l" in flags else f"{both}>>{by}")
        if name == "bfe":
            start, length = (self.value(source, "u8") for source in sources[1:])
            top = f"({kind[0]}64)((u64)({values[0]}>>{start})<<(64-{length}))"
            return self.assign(target, kind, f"{top}>>(64-{length})")
        if name == "bfi":
            mask = f"(((1ull<<{values[3]})-1)<<{values[2]})"
            return self.assign(target, kind, f"({values[1]}&~{mask})|((u64){values[0]}<<{values[2]}&{mask})")
        if name == "clz":
            return self.assign(target, "u32", f"{values[0]}?__builtin_clzll({values[0]})-{64 - width}:{width}")
        if name not in INTEGER_OPS or (name == "prmt" and len(flags) > 1):
            return None
        return self.assign(target, kind, INTEGER_OPS[name].format(*values))

    def op_mov(self, name, flags, kinds, operands):
        targets, sources = map(elements, operands)
        if kinds[0] == "pred":
            return self.assign(targets[0], "pred", self.value(sources[0], "pred"))
        piece = bits(kinds[0]) // max(len(targets), len(sources))
        whole = "|".join(
            f"(u64)(u{piece if len(sources) > 1 else 64}){self.raw(s)}<<{i * piece}" for i, s in enumerate(sources)
        )
        return f"u64 v={whole};" + "".join(
            self.assign(t, f"b{piece if len(targets) > 1 else bits(kinds[0])}", f"v>>{i * piece}")
            for i, t in enumerate(targets)
        )

    op_cvta = op_mov

    def op_selp(self, name, flags, kinds, operands):
        target, yes, no, test = operands
        return self.assign(target, f"b{bits(kinds[0])}", f"{self.raw(test)}?{self.raw(yes)}:{self.raw(no)}")

    def op_setp(self, name, flags, kinds, operands):
        kind, test, targets = kinds[0], flags[0], operands[0].split("|")
        code = ""
        for index, target in enumerate(targets):
            if kind.endswith("x2"):
                a, b = (f"{kind[:-2]}({self.raw(o)}>>{16 * index})" for o in operands[1:3])
            else:
                a, b = (self.value(o, kind, "ftz" in flags) for o in operands[1:3])
            result = f"({a}{COMPARE.get(test[:2])}{b})"
            if "f" in kind:
                unordered = f"(isnan({a})||isnan({b}))"
                result = {"nan": unordered, "num": f"!{unordered}"}.get(
                    test, f"({unordered}||{result})" if len(test) == 3 else f"(!{unordered}&&{result})"
                )
            if index and not kind.endswith("x2"):
                result = f"!{result}"
            if flags[1] in LOGIC:
                result += f"{LOGIC[flags[1]]}{self.value(operands[3], 'pred')}"
            code += self.assign(target.strip(), "pred", result)
        return code

    def op_cvt(self, name, flags, kinds, operands):
        if len(kinds) != 2:
            return None
        to, source = kinds
        values = [self.value(operand, source, "ftz" in flags) for operand in operands[1:]]
        if to.endswith("x2"):
            return self.assign(operands[0], "b32", f"of_{to[:-2]}({values[0]})<<16|of_{to[:-2]}({values[1]})")
        result = values[0]
        if mode := next((TO_INTEGER[flag] for flag in flags if flag in TO_INTEGER), None):
            result = f"{mode}({result})"
        if to in FLOATS:
            return self.assign(operands[0], to, f"fmin(fmax({result},0),1)" if "sat" in flags else result)
        if source in FLOATS:
            low, high = (-(2 ** (bits(to) - 1)), 2 ** (bits(to) - 1) - 1) if to[0] == "s" else (0, 2 ** bits(to) - 1)
            result = f"isnan({result})?0:({to})fminl(fmaxl({result},{low}.0L),{high}.0L)"
        return f"{self.register(operands[0])}=({to})({result});"

    def op_ld(self, name, flags, kinds, operands):
        place, registers = operands[1 if name == "ld" else 0], elements(operands[0 if name == "ld" else 1])
        space = next((flag.split(":")[0] for flag in flags if re.match("param|shared|local", flag)), "global")
        if space == "param":
            slot, *offset = place.strip("[] ").split("+")
            if len(registers) > 1 or any(map(int, offset)):
                return None
            target, source = (registers[0], slot) if name == "ld" else (slot, registers[0])
            kind = kinds[0] if kinds[0][0] == "s" else f"u{bits(kinds[0])}"
            return f"{self.register(target)}=({kind}){self.raw(source)};"
        kind = kinds[0] if kinds[0][0] == "s" else f"u{bits(kinds[0])}"
        where = {"shared": f"shared+(u32)({self.address(place)})", "local": f"t->local+{self.address(place)}"}
        if name == "ld":
            move = (
                f"memcpy(v,{where[space]},sizeof v);"
                if space in where
                else f"access_global({self.address(place)},v,sizeof v,0);"
            )
            return f"{kind} v[{len(registers)}];{move}" + "".join(
                f"{self.register(register)}=v[{i}];" for i, register in enumerate(registers)
            )
        values = f"{kind} v[]={{{','.join(self.raw(register) for register in registers)}}};"
        if space in where:
            return f"{values}memcpy({where[space]},v,sizeof v);"
        return f"{self.pause('AT_STORE')}{values}access_global({self.address(place)},v,sizeof v,1);"

    op_st = op_ld

    def op_atom(self, name, flags, kinds, operands):
        target, place, *sources = operands if name == "atom" else ["_", *operands]
        kind, unit = kinds[0], f"u{bits(kinds[0])}"
        if kind.endswith("x2") or any(flag.startswith("shared") for flag in flags):
            return None
        old, new = self.value("_old", kind), [self.value(source, kind) for source in sources]
        table = (FLOAT_OPS if kind in FLOATS else INTEGER_OPS) | {"exch": "{1}", "cas": "{0}=={1}?{2}:{0}"}
        result = table[next(flag for flag in flags if flag in table)].format(old, *new, f="")
        return (
            f"{self.pause('AT_STORE')}{unit} *p=atomic_address({self.address(place)},sizeof *p);"
            f"{self.register('_old')}=*p;{self.assign('_new', kind, result)}*p={self.register('_new')};"
            f"{self.register(elements(target)[0])}={self.register('_old')};"
        )

    op_red = op_atom

    def exchange(self, value: str) -> str:
        return f"t->sent={value};{self.pause('AT_WARP')}int lane=t->tid&31;"

    def op_shfl(self, name, flags, kinds, operands):
        by, clamp = self.value(operands[2], "s32"), self.value(operands[3], "s32")
        source = {
            "bfly": f"lane^{by}",
            "up": f"lane-{by}",
            "down": f"lane+{by}",
            "idx": f"(lane&segment)|({by}&31&~segment)",
        }[flags[1]]
        return (
            f"{self.exchange(self.raw(operands[1]))}int segment={clamp}>>8&31,from={source},"
            f"limit=(lane&segment)|({clamp}&31&~segment);"
            + self.assign(operands[0], "b32", f"received[from{'>=' if flags[1] == 'up' else '<='}limit?from:lane]")
        )

    def op_redux(self, name, flags, kinds, operands):
        kind = kinds[0].replace("b", "u")
        fold = INTEGER_OPS[flags[1]].format("v", f"({kind})received[i]")
        return (
            f"{self.exchange(self.raw(operands[1]))}{kind} v=received[lane];for(int i=0;i<32;i++)"
            f"if(i!=lane&&{self.raw(operands[2])}>>i&1)v={fold};" + self.assign(operands[0], kind, "v")
        )

    def op_vote(self, name, flags, kinds, operands):
        members = self.value(operands[2], "u32")
        result = {"ballot": "v", "any": "v!=0", "all": f"v=={members}"}[flags[1]]
        return (
            f"{self.exchange(self.raw(operands[1]))}u32 v=0;for(int i=0;i<32;i++)v|=(received[i]!=0)<<i;"
            f"v&={members};" + self.assign(operands[0], kinds[0], result)
        )

    def op_ldmatrix(self, name, flags, kinds, operands):
        code = self.exchange(self.address(operands[1]))
        for i, target in enumerate(elements(operands[0])):
            if "trans" in flags:
                low, high = (f"*(u16*)(shared+(u32)received[{8 * i + k}+lane%4*2]+lane/4*2)" for k in (0, 1))
                code += self.assign(target, "b32", f"{low}|(u32){high}<<16")
            else:
                code += self.assign(target, "b32", f"*(u32*)(shared+(u32)received[{8 * i}+lane/4]+lane%4*4)")
        return code

    def op_cp(self, name, flags, kinds, operands):
        if len(operands) < 3:
            return ""
        size = self.raw(operands[2])
        valid = self.value(operands[3], "u32") if len(operands) > 3 else size
        return (
            f"u8 *p=shared+(u32)({self.address(operands[0])});memset(p,0,{size});"
            f"if({valid})access_global({self.address(operands[1])},p,{valid},0);"
        )

    def op_bar(self, name, flags, kinds, operands):
        return None if "red" in flags else self.pause("AT_WARP" if "warp" in flags else "AT_BARRIER")

    op_barrier = op_bar

    def op_bra(self, name, flags, kinds, operands):
        return f"goto {self.label(operands[0])};"

    def op_call(self, name, flags, kinds, operands):
        results = elements(operands.pop(0)) if operands[0].startswith("(") else []
        callee = operands[0]
        if callee not in self.functions:
            return 'fail("device assertion failed",0);' if callee == "__assertfail" else None
        arguments = zip(self.functions[callee], elements(operands[1]))
        self.resume_points += 1
        return (
            "".join(f"{self.register(formal, callee)}={self.raw(actual)};" for formal, actual in arguments)
            + f"{self.register('_back', callee)}={self.resume_points};goto {self.label('', callee)};"
            + f"case {self.resume_points}:;"
            + "".join(f"{self.register(r)}={self.register('func_retval0', callee)};" for r in results)
        )

    def op_ret(self, name, flags, kinds, operands):
        return "return DONE;" if self.is_entry else f"t->pc={self.register('_back')};goto again;"

    def op_trap(self, name, flags, kinds, operands):
        return 'fail("trap",0);'

    def op_fence(self, name, flags, kinds, operands):
        return ""

    op_membar = op_createpolicy = op_prefetch = op_fence
