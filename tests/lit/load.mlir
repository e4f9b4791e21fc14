// RUN: opt-tool --load %examples/fast_gelu_pass.py --fast-gelu %s | FileCheck %s -DFORM=tanh
// RUN: opt-tool %s --load %examples/fast_gelu_pass.py \
// RUN:   --pass-pipeline='builtin.module(fast-gelu{form=quick},cse)' | FileCheck %s -DFORM=quick

// CHECK-LABEL: func.func @a_loaded_pass_runs_with_its_options
// CHECK-NEXT:  "ow.gelu"({{.+}}) {approximate = "[[FORM]]"}
// CHECK-NEXT:  "ow.gelu"({{.+}}) {approximate = "quick"}
func.func @a_loaded_pass_runs_with_its_options(%x: tensor<3xf32>) -> tensor<3xf32> {
  %exact = "ow.gelu"(%x) : (tensor<3xf32>) -> tensor<3xf32>
  %chosen = "ow.gelu"(%exact) {approximate = "quick"} : (tensor<3xf32>) -> tensor<3xf32>
  return %chosen : tensor<3xf32>
}
