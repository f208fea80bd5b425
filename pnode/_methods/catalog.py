"""The valid values of `method=`, and the explicit tableaus that PETSc does not provide."""

from pnode._methods.tableau import ButcherTableau

# fmt: off
# Tsitouras (2011), the 5(4) pair.
_TSIT5_B = [0.09646076681806523, 0.01, 0.4798896504144996, 1.379008574103742,
            -3.290069515436081, 2.324710524099774]
_TSIT5 = ButcherTableau.from_rows(
    "tsit5", 5,
    [
        [0.161],
        [-0.008480655492356989, 0.335480655492357],
        [2.8971530571054935, -6.359448489975075, 4.3622954328695815],
        [5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525],
        [5.86145544294642, -12.92096931784711, 8.159367898576159, -0.071584973281401,
         -0.028269050394068383],
        _TSIT5_B,
    ],
    [*_TSIT5_B, 0],
    [0.09468075576583945, 0.009183565540343254, 0.4877705284247616, 1.234297566930479,
     -2.7077123499835256, 1.866628418170587, 1 / 66],
)

# Prince and Dormand (1981), the 8(7) pair with 13 stages.
_DOPRI8 = ButcherTableau.from_rows(
    "dopri8", 8,
    [
        [0.05555555555555555],
        [0.020833333333333332, 0.0625],
        [0.03125, 0, 0.09375],
        [0.3125, 0, -1.171875, 1.171875],
        [0.0375, 0, 0, 0.1875, 0.15],
        [0.04791013711111111, 0, 0, 0.11224871277777777, -0.02550567377777778,
         0.012846823888888888],
        [0.01691798978729228, 0, 0, 0.3878482784860432, 0.03597736985150033, 0.19697021421566607,
         -0.17271385234050185],
        [0.0690957533591923, 0, 0, -0.6342479767288541, -0.16119757522460407, 0.13865030945882525,
         0.9409286140357562, 0.21163632648194397],
        [0.1835569968390454, 0, 0, -2.4687680843155926, -0.29128688781630047, -0.026473020233117376,
         2.8478387641928005, 0.2813873314698498, 0.12374489986331466],
        [-1.2154248173958881, 0, 0, 16.672608665945774, 0.915741828416818, -6.056605804357471,
         -16.00357359415618, 14.849303086297663, -13.371575735289849, 5.134182648179638],
        [0.25886091643826425, 0, 0, -4.774485785489205, -0.4350930137770325, -3.0494833320722416,
         5.5779200399360995, 6.15583158986104, -5.062104586736939, 2.193926173180679,
         0.13462799865933495],
        [0.8224275996265075, 0, 0, -11.658673257277664, -0.7576221166909362, 0.7139735881595816,
         12.075774986890057, -2.127659113920403, 1.9901662070489554, -0.23428647154404028,
         0.17589857770794226, 0],
    ],
    [0.041747491141530244, 0, 0, 0, 0, -0.05545232861123931, 0.2393128072011801, 0.703510669403443,
     -0.7597596138144609, 0.6605630309222863, 0.15818748251012332, -0.2381095387528628, 0.25],
    [0.0295532136763535, 0, 0, 0, 0, -0.828606276487797, 0.3112409000511183, 2.467345190599887,
     -2.546941651841909, 1.4435485836767752, 0.07941559588112729, 0.044444444444444425, 0],
)

# Dormand and Prince (1980). PETSc's 5dp has the same `a` and `b`. This pair uses Shampine's error
# estimate, which is two thirds of the original, so that tolerances match those of torchdiffeq.
_DOPRI5_B = [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84]
_DOPRI5 = ButcherTableau.from_rows(
    "dopri5", 5,
    [
        [1 / 5],
        [3 / 40, 9 / 40],
        [44 / 45, -56 / 15, 32 / 9],
        [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
        [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
        _DOPRI5_B,
    ],
    [*_DOPRI5_B, 0],
    [1951 / 21600, 0, 22642 / 50085, 451 / 720, -12231 / 42400, 649 / 6300, 1 / 60],
)

# These tableaus are registered with PETSc under their names, so -ts_rk_type accepts them too.
BUILTIN_TABLEAUS = (
    ButcherTableau.from_rows("midpoint", 2, [[1 / 2]], [0, 1]),
    ButcherTableau.from_rows("heun2", 2, [[1]], [1 / 2, 1 / 2]),
    ButcherTableau.from_rows("heun3", 3, [[1 / 3], [0, 2 / 3]], [1 / 4, 0, 3 / 4]),
    ButcherTableau.from_rows("rk4", 4, [[1 / 3], [-1 / 3, 1], [1, -1, 1]],
                             [1 / 8, 3 / 8, 3 / 8, 1 / 8]),
    ButcherTableau.from_rows("fehlberg2", 2, [[1 / 2], [1 / 256, 255 / 256]],
                             [1 / 512, 255 / 256, 1 / 512], [1 / 256, 255 / 256, 0]),
    _DOPRI5,
    _TSIT5,
    _DOPRI8,
)
# fmt: on

# Maps each explicit method to its -ts_rk_type.
EXPLICIT_METHODS = {
    "euler": "1fe",
    "milstein": "1fe",  # An SDE adds Milstein's term to its slope. Without noise, the term is zero.
    "heun": "heun2",
    "rk4_classic": "4",
    "adaptive_heun": "2a",
    "bosh3": "3bs",
} | {tableau.name: tableau.name for tableau in BUILTIN_TABLEAUS}

# Maps each implicit method to a family and a member of it. The family is a -ts_type, or "builtin"
# for a key of `BUILTIN_DIRKS`. The member is a tableau name, or the value of theta.
IMPLICIT_METHODS: dict[str, tuple[str, str | float]] = {
    "stiff": ("arkimex", "4"),
    "imex": ("arkimex", "3"),
    "imex1": ("builtin", "imex1"),
    "imex2": ("arkimex", "2e"),
    "imex3": ("arkimex", "3"),
    "imex4": ("arkimex", "4"),
    "imex5": ("arkimex", "5"),
    "beuler": ("theta", 1.0),
    "implicit_euler": ("theta", 1.0),
    "cn": ("theta", 0.5),
    "trapezoid": ("theta", 0.5),
    "theta": ("theta", 0.5),
    "implicit_midpoint": ("theta", 0.5),
    "sdirk2": ("builtin", "sdirk2"),
    "trbdf2": ("builtin", "trbdf2"),
}

# Every valid value of `method=`.
METHOD_NAMES = [*EXPLICIT_METHODS, *IMPLICIT_METHODS]

# Maps each method of torchdiffeq or torchsde that has no adjoint in PETSc to the closest that has.
UNSUPPORTED_METHODS = {
    "explicit_adams": "rk4",
    "implicit_adams": "rk4",
    "fixed_adams": "rk4",
    "gl4": "stiff",
    "gl6": "stiff",
    "radauIIA3": "stiff",
    "radauIIA5": "stiff",
    "scipy_solver": "stiff",
    "srk": "milstein",
    "euler_heun": "heun",
    "reversible_heun": "heun",
    "adjoint_reversible_heun": "heun",
    "log_ode": "midpoint",
}
