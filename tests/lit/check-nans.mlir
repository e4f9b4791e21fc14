// RUN: opt-tool %s --check-nans --split-input-file | FileCheck %s

// CHECK-LABEL: func.func @a_nan_in_the_operand_excuses_one_in_the_result
// CHECK-SAME:  (%[[X:.+]]: tensor<3xf32>)
// CHECK-NEXT:  %[[Y:.+]] = "ow.log"(%[[X]])
// CHECK-NEXT:  "ow.is_nan"(%[[X]])
// CHECK-NEXT:  "ow.is_nan"(%[[Y]])
// CHECK:       "ow.check"({{.+}}log made a NaN in f32[3]
// CHECK-NEXT:  return %[[Y]]
func.func @a_nan_in_the_operand_excuses_one_in_the_result(%x: tensor<3xf32>) -> tensor<3xf32> {
  %y = "ow.log"(%x) : (tensor<3xf32>) -> tensor<3xf32>
  return %y : tensor<3xf32>
}

// -----

// CHECK-LABEL: func.func @views_integers_and_unused_ops_get_no_check
// CHECK-NOT:   "ow.check"
// CHECK:       return
func.func @views_integers_and_unused_ops_get_no_check(%x: tensor<2x3xf32>, %i: tensor<4xi32>) -> (tensor<3x2xf32>, tensor<4xi32>) {
  %unused = "ow.log"(%x) : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %y = "ow.permute"(%x) {dims = array<i64: 1, 0>} : (tensor<2x3xf32>) -> tensor<3x2xf32>
  %j = "ow.negate"(%i) : (tensor<4xi32>) -> tensor<4xi32>
  return %y, %j : tensor<3x2xf32>, tensor<4xi32>
}
