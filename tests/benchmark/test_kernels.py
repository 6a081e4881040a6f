from omnistvg_jax.benchmark import kernels

PROGRAM = """HloModule step

%fused (p: f32[4]) -> f32[4] {
  %p = f32[4]{0} parameter(0)
  ROOT %inside = f32[4]{0} negate(%p)
}

%body (state: (f32[4])) -> (f32[4]) {
  %state = (f32[4]{0}) parameter(0)
  %x = f32[4]{0} get-tuple-element(%state), index=0
  %turn = f32[4]{0} fusion(%x), kind=kLoop, calls=%fused
  ROOT %next = (f32[4]{0}) tuple(%turn)
}

%more (state: (f32[4])) -> pred[] {
  ROOT %yes = pred[] constant(true)
}

ENTRY %main (a: bf16[2,8], b: (f32[4])) -> bf16[2,2] {
  %a = bf16[2,8]{1,0} parameter(0)
  %b = (f32[4]{0}) parameter(1)
  %known = (f32[4]{0}) while(%b), condition=%more, body=%body, metadata={op_name="f/loss"}, \
backend_config={"known_trip_count":{"n":"7"}}
  %open = (f32[4]{0}) while(%known), condition=%more, body=%body
  %same = bf16[8,2]{0,1} bitcast(%a)
  %call = (bf16[2,2]{1,0}, s8[4096]{0}) custom-call(%a, %same), metadata={op_name="f/text/dot"}
  ROOT %result = bf16[2,2]{1,0} get-tuple-element(%call), index=0
}
"""


def test_a_loop_counts_once_a_trip_and_scratch_and_views_move_nothing():
    assert kernels.parse_kernels(PROGRAM) == [
        ("f/loss", 7, 16 + 16, False),
        ("", 1, 16 + 16, True),
        ("f/text/dot", 1, 32 + 32 + 8, False),
    ]
