// RUN: opt-tool %s --decompose --split-input-file | FileCheck %s

// CHECK-LABEL: func.func @a_matmul_is_a_contraction
// CHECK-SAME:  (%[[X:.+]]: tensor<2x3xf32>, %[[W:.+]]: tensor<3x4xf32>)
// CHECK-NEXT:  %[[Y:.+]] = "ow.contract"(%[[X]], %[[W]]) {subscripts = "mk,kn->mn"}
// CHECK-NEXT:  return %[[Y]]
func.func @a_matmul_is_a_contraction(%x: tensor<2x3xf32>, %w: tensor<3x4xf32>) -> tensor<2x4xf32> {
  %y = "ow.matmul"(%x, %w) : (tensor<2x3xf32>, tensor<3x4xf32>) -> tensor<2x4xf32>
  return %y : tensor<2x4xf32>
}

// -----

// CHECK-LABEL: func.func @softmax_subtracts_its_maximum
// CHECK:       "ow.reduce_max"
// CHECK:       %[[SHIFTED:.+]] = "ow.sub"
// CHECK-NEXT:  %[[E:.+]] = "ow.exp_weight"(%[[SHIFTED]])
// CHECK-NEXT:  "ow.sum"(%[[E]])
// CHECK-NOT:   "ow.softmax"
func.func @softmax_subtracts_its_maximum(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %y = "ow.softmax"(%x) {axis = array<i64: 1>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}

// -----

// CHECK-LABEL: func.func @an_f16_sum_rounds_once
// CHECK-NEXT:  %[[WIDE:.+]] = "ow.cast"({{.+}}) {dtype = "f32"}
// CHECK-NEXT:  %[[SUM:.+]] = "ow.sum"(%[[WIDE]])
// CHECK-NEXT:  "ow.cast"(%[[SUM]]) {dtype = "f16"}
func.func @an_f16_sum_rounds_once(%x: tensor<2x3xf16>) -> tensor<2x1xf16> {
  %y = "ow.sum"(%x) {axis = array<i64: 1>} : (tensor<2x3xf16>) -> tensor<2x1xf16>
  return %y : tensor<2x1xf16>
}

// -----

// CHECK-LABEL: func.func @a_concat_of_several_stays_one_op
// CHECK-NEXT:  %[[Y:.+]] = "ow.concat"
// CHECK-NEXT:  return %[[Y]]
func.func @a_concat_of_several_stays_one_op(%x: tensor<2xf32>) -> tensor<10xf32> {
  %y = "ow.concat"(%x, %x, %x, %x, %x) {axis = 0} : (tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<10xf32>
  return %y : tensor<10xf32>
}

// -----

// CHECK-LABEL: func.func @stop_gradient_leaves_nothing
// CHECK-SAME:  (%[[X:.+]]: tensor<2xf32>)
// CHECK-NEXT:  return %[[X]]
func.func @stop_gradient_leaves_nothing(%x: tensor<2xf32>) -> tensor<2xf32> {
  %y = "ow.stop_gradient"(%x) : (tensor<2xf32>) -> tensor<2xf32>
  return %y : tensor<2xf32>
}

// -----

// CHECK-LABEL: func.func @only_the_taken_elements_are_widened
// CHECK-NEXT:  %[[TAKEN:.+]] = "ow.take"(%arg0, %arg1) : {{.*}} -> tensor<3xbf16>
// CHECK-NEXT:  "ow.cast"(%[[TAKEN]])
func.func @only_the_taken_elements_are_widened(%x: tensor<9xbf16>, %i: tensor<3xi64>) -> tensor<3xf32> {
  %wide = "ow.cast"(%x) {dtype = "f32"} : (tensor<9xbf16>) -> tensor<9xf32>
  %y = "ow.take"(%wide, %i) : (tensor<9xf32>, tensor<3xi64>) -> tensor<3xf32>
  return %y : tensor<3xf32>
}

// -----

// CHECK-LABEL: func.func @a_product_that_nothing_differentiates_is_a_reduction
// CHECK-NOT:   "ow.cumulative"
// CHECK:       "ow.reduce_product"{{.*}} -> tensor<3x1xf64>
func.func @a_product_that_nothing_differentiates_is_a_reduction(%x: tensor<3x9xf32>) -> tensor<3x1xf32> {
  %y = "ow.prod"(%x) {axis = array<i64: 1>} : (tensor<3x9xf32>) -> tensor<3x1xf32>
  return %y : tensor<3x1xf32>
}

// -----

// With a stride of 2, at most 2 of a window's 3 offsets reach a position.
// CHECK-LABEL: func.func @windows_are_added_only_where_they_land_and_are_kept
// CHECK:       %[[ALL:.+]] = "ow.spread_windows"{{.*}} -> tensor<11x2xf32>
// CHECK-NEXT:  %[[KEPT:.+]] = "ow.slice"(%[[ALL]]){{.*}} -> tensor<9x2xf32>
// CHECK-NEXT:  "ow.sum"(%[[KEPT]])
func.func @windows_are_added_only_where_they_land_and_are_kept(%x: tensor<5x3xf32>) -> tensor<9xf32> {
  %y = "ow.overlap_add"(%x) {axes = array<i64: 0>, lengths = [11], strides = array<i64: 2>, dilations = array<i64: 1>} : (tensor<5x3xf32>) -> tensor<11xf32>
  %z = "ow.slice"(%y) {starts = [1], steps = array<i64: 1>, shape = [9]} : (tensor<11xf32>) -> tensor<9xf32>
  return %z : tensor<9xf32>
}
