// Prints a fused function's formula. A loop repeats the arithmetic that it needs, and a driver merges what it can.

#include "primitives/ufuncs"
#include "kernels/activation"

#if kernel == "fused.elements"
fn elements(j: u32) {
  #for name in scalars
  let ${name} = vec4f(task.${name});
  #end
  #for step in formula[0].body
  #include "primitives/step"
  #end
}
#else
// `row_max` takes finite numbers. With every size two steps lower, there is room for the infinities and NaN.
fn row_peak(pass_index: u32, ends: Extremes) -> vec4f {
  let greatest = select(ends.unsigned_min, bitcast<vec4u>(ends.signed_max), ends.signed_max >= vec4i());
  let has_nan = (ends.signed_max > vec4i(INFINITY)) | (ends.unsigned_max > NEGATIVE_INFINITY_BITS);
  let lowered = select(greatest - min(greatest & ~SIGN, vec4u(2u)), bits_of(vec4f(HIGHEST)), has_nan);
  let peak = vec4f(row_max(pass_index, bitcast<vec4f>(lowered)));
  let raised = bitcast<vec4f>(bits_of(peak) + select(vec4u(2u), vec4u(), size_of(peak) == vec4u()));
  return picked(is_nan(raised), vec4f(not_a_number()), raised);
}

fn rows() {
  #for name in scalars
  let ${name} = vec4f(task.${name});
  #end
  const j = 0u;
  #for index in range(len(formula))
  #for loop in [formula[index]]
  #for step in loop.before
  #include "primitives/step"
  #end
  #for step in loop.reductions
  var ${step.name}_own = ${"NO_EXTREMES" if step.function == "max" else "vec4f()"};
  #end
  #if loop.body
  for (var j = 0u; j < QUADS; j++) {
    #for step in loop.body + loop.reductions
    #include "primitives/step"
    #end
  }
  #end
  #if loop.reductions and loop.reductions[0].function == "max"
  let ${loop.reductions[0].name} = row_peak(${index}u, ${loop.reductions[0].name}_own);
  #elif loop.reductions
  #for terms in [[step.name + "_own" for step in loop.reductions] + ["vec4f()"] * 3]
  let sums_${index} = row_sums(${index}u, ${len(loop.reductions)}u, ${", ".join(terms[:4])});
  #end
  #for place in range(len(loop.reductions))
  let ${loop.reductions[place].name} = vec4f(sums_${index}[${place}]);
  #end
  #end
  #end
  #end
}
#end
