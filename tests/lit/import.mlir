// RUN: opt-tool %s --import --canonicalize --split-input-file | FileCheck %s

// CHECK-LABEL: func.func @a_product_adds_to_its_initial_value
// CHECK-SAME:    (%[[X:.+]]: tensor<2x3xf32>, %[[W:.+]]: tensor<3x4xf32>, %[[B:.+]]: tensor<2x4xf32>)
// CHECK-NEXT:    %[[P:.+]] = "ow.contract"(%[[X]], %[[W]])
// CHECK-NEXT:    "ow.add"(%[[B]], %[[P]])
func.func @a_product_adds_to_its_initial_value(%x: tensor<2x3xf32>, %w: tensor<3x4xf32>, %b: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %y = linalg.matmul ins(%x, %w : tensor<2x3xf32>, tensor<3x4xf32>) outs(%b : tensor<2x4xf32>) -> tensor<2x4xf32>
  return %y : tensor<2x4xf32>
}

// -----

// CHECK-LABEL: func.func @a_linear_map_is_a_view
// CHECK-NEXT:    "ow.slice"{{.*}}steps = array<i64: -2>
// CHECK-NEXT:    return
func.func @a_linear_map_is_a_view(%x: tensor<7xf32>, %out: tensor<3xf32>) -> tensor<3xf32> {
  %y = linalg.generic {indexing_maps = [affine_map<(i) -> (6 - 2 * i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      ins(%x : tensor<7xf32>) outs(%out : tensor<3xf32>) {
  ^bb0(%a: f32, %b: f32):
    linalg.yield %a : f32
  } -> tensor<3xf32>
  return %y : tensor<3xf32>
}

// -----

// The total is the right operand of a subtraction, so the order of the terms matters.
// CHECK-LABEL: func.func @a_fold_that_is_not_associative_is_a_loop
// CHECK-NOT:     "ow.sum"
// CHECK:         "ow.while_loop"
func.func @a_fold_that_is_not_associative_is_a_loop(%x: tensor<7xf32>, %out: tensor<f32>) -> tensor<f32> {
  %y = linalg.reduce ins(%x : tensor<7xf32>) outs(%out : tensor<f32>) dimensions = [0]
  (%a: f32, %total: f32) {
    %next = arith.subf %a, %total : f32
    linalg.yield %next : f32
  }
  return %y : tensor<f32>
}

// -----

// CHECK-LABEL: func.func @an_open_size_is_named_after_its_argument
// CHECK-SAME:    tensor<2x?xf32, ["arg0_1"]>
// CHECK-NEXT:    "ow.tanh"
func.func @an_open_size_is_named_after_its_argument(%x: tensor<2x?xf32>) -> tensor<2x?xf32> {
  %y = tosa.tanh %x : (tensor<2x?xf32>) -> tensor<2x?xf32>
  return %y : tensor<2x?xf32>
}

// -----

// CHECK-LABEL: func.func @their_ops_mix_with_ours
// CHECK-NEXT:    %[[E:.+]] = "ow.exp"
// CHECK-NEXT:    "ow.add"(%[[E]],
func.func @their_ops_mix_with_ours(%a: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "ow.exp"(%a) : (tensor<4xf32>) -> tensor<4xf32>
  %1 = arith.addf %0, %a : tensor<4xf32>
  return %1 : tensor<4xf32>
}
