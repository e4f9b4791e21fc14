// RUN: opt-tool %s --autodiff --split-input-file | FileCheck %s
// RUN: opt-tool %s --autodiff="mode=forward argnums=0" --split-input-file | FileCheck %s --check-prefix=JVP

// CHECK-LABEL: func.func @exp_reuses_its_result(
// CHECK-LABEL: func.func @exp_reuses_its_result_vjp
// CHECK-SAME:  (%[[X:.+]]: tensor<3xf32>, %[[G:.+]]: tensor<3xf32>)
// CHECK-NEXT:  %[[Y:.+]] = "ow.exp"(%[[X]])
// CHECK-NEXT:  %[[DX:.+]] = "ow.mul"(%[[G]], %[[Y]])
// CHECK-NEXT:  return %[[Y]], %[[DX]]
// JVP-LABEL:   func.func @exp_reuses_its_result_jvp
// JVP-SAME:    (%[[X:.+]]: tensor<3xf32>, %[[DX:.+]]: tensor<3xf32>)
// JVP-NEXT:    %[[Y:.+]] = "ow.exp"(%[[X]])
// JVP-NEXT:    %[[DY:.+]] = "ow.mul"(%[[DX]], %[[Y]])
// JVP-NEXT:    return %[[Y]], %[[DY]]
func.func @exp_reuses_its_result(%x: tensor<3xf32>) -> tensor<3xf32> {
  %y = "ow.exp"(%x) : (tensor<3xf32>) -> tensor<3xf32>
  return %y : tensor<3xf32>
}

// -----

// CHECK-LABEL: func.func @each_chosen_operand_has_a_derivative_vjp
// CHECK-SAME:  (%[[X:.+]]: tensor<2x3xf32>, %[[W:.+]]: tensor<3x4xf32>, %[[G:.+]]: tensor<2x4xf32>)
// CHECK-DAG:   "ow.contract"(%[[G]], %[[W]]) {subscripts = "mn,kn->mk"}
// CHECK-DAG:   "ow.contract"(%[[X]], %[[G]]) {subscripts = "mk,mn->kn"}
// JVP-LABEL:   func.func @each_chosen_operand_has_a_derivative_jvp
// JVP-SAME:    (%{{.+}}: tensor<2x3xf32>, %[[W:.+]]: tensor<3x4xf32>, %[[DX:.+]]: tensor<2x3xf32>) ->
// JVP:         %[[DY:.+]] = "ow.contract"(%[[DX]], %[[W]])
// JVP-NEXT:    return %{{.+}}, %[[DY]]
func.func @each_chosen_operand_has_a_derivative(%x: tensor<2x3xf32>, %w: tensor<3x4xf32>) -> tensor<2x4xf32> {
  %y = "ow.contract"(%x, %w) {subscripts = "mk,kn->mn"} : (tensor<2x3xf32>, tensor<3x4xf32>) -> tensor<2x4xf32>
  return %y : tensor<2x4xf32>
}

// -----

// CHECK-LABEL: func.func @a_cotangent_is_permuted_back_vjp
// CHECK:       "ow.permute"({{.+}}) {dims = array<i64: 2, 0, 1>}
func.func @a_cotangent_is_permuted_back(%x: tensor<2x3x4xf32>) -> tensor<3x4x2xf32> {
  %y = "ow.permute"(%x) {dims = array<i64: 1, 2, 0>} : (tensor<2x3x4xf32>) -> tensor<3x4x2xf32>
  return %y : tensor<3x4x2xf32>
}

// -----

// CHECK-LABEL: func.func @integers_and_weights_have_none_vjp
// CHECK-SAME:  {ow.weight = "w"}) -> (tensor<2xf32>, tensor<5xf32>) {
func.func @integers_and_weights_have_none(%x: tensor<5xf32>, %i: tensor<2xi64>, %w: tensor<2xf32> {ow.weight = "w"}) -> tensor<2xf32> {
  %picked = "ow.gather"(%x, %i) {axis = 0} : (tensor<5xf32>, tensor<2xi64>) -> tensor<2xf32>
  %y = "ow.mul"(%picked, %w) : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  return %y : tensor<2xf32>
}

// -----

// CHECK-LABEL: func.func @nothing_flows_through_stop_gradient_vjp
// CHECK:       "ow.constant"() {value = dense<0.000000e+00>
// CHECK-NOT:   "ow.mul"
func.func @nothing_flows_through_stop_gradient(%x: tensor<3xf32>) -> tensor<3xf32> {
  %held = "ow.stop_gradient"(%x) : (tensor<3xf32>) -> tensor<3xf32>
  %y = "ow.exp"(%held) : (tensor<3xf32>) -> tensor<3xf32>
  return %y : tensor<3xf32>
}
