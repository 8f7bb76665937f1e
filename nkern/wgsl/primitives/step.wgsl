// One `step` of a fused function's formula, for quad `j`. It is indented to lie inside a loop.

    #if step.function == "load"
    let ${step.name} = load_${step.operand}(j);
    #elif step.operand
    ${step.function}_${step.operand}(j, ${step.args[0]});
    #elif step.function == "sum"
    ${step.name}_own += inside(j, ${step.args[0]}, 0.0);
    #elif step.function == "max"
    ${step.name}_own = with_terms(${step.name}_own, inside(j, ${step.args[0]}, special(NEGATIVE_INFINITY_BITS).x));
    #elif step.function.startswith("activation.")
    let ${step.name} = opt_barrier(unless_nan(${step.args[0]}, ${step.function.partition(".")[2]}(${", ".join(step.args)})));
    #else
    let ${step.name} = np_${step.function}(${", ".join(step.args)});
    #end
