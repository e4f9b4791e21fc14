// RUN: opt-tool %s --fuse --split-input-file | FileCheck %s

// CHECK-LABEL: func.func @a_chain_through_a_view_is_one_kernel
// CHECK-NEXT:  %[[Y:.+]] = "ow.fusion"
// CHECK-NEXT:  ^bb0
// CHECK-NEXT:  "ow.exp"
// CHECK-NEXT:  "ow.permute"
// CHECK-NEXT:  "ow.add"
// CHECK-NOT:   "ow.fusion"
// CHECK:       return %[[Y]]
func.func @a_chain_through_a_view_is_one_kernel(%x: tensor<2x3xf32>, %b: tensor<3x2xf32>) -> tensor<3x2xf32> {
  %e = "ow.exp"(%x) : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %t = "ow.permute"(%e) {dims = array<i64: 1, 0>} : (tensor<2x3xf32>) -> tensor<3x2xf32>
  %y = "ow.add"(%t, %b) : (tensor<3x2xf32>, tensor<3x2xf32>) -> tensor<3x2xf32>
  return %y : tensor<3x2xf32>
}

// -----

// CHECK-LABEL: func.func @a_matmul_takes_its_epilogue
// CHECK-NEXT:  %[[Y:.+]] = "ow.fusion"
// CHECK-NEXT:  ^bb0
// CHECK-NEXT:  "ow.contract"
// CHECK-NEXT:  "ow.broadcast_to"
// CHECK-NEXT:  "ow.add"
// CHECK-NEXT:  "ow.gelu"
// CHECK-NOT:   "ow.fusion"
// CHECK:       return %[[Y]]
func.func @a_matmul_takes_its_epilogue(%x: tensor<?x30xf32, ["n"]>, %w: tensor<30x40xf32>, %b: tensor<40xf32>) -> tensor<?x40xf32, ["n"]> {
  %p = "ow.matmul"(%x, %w) : (tensor<?x30xf32, ["n"]>, tensor<30x40xf32>) -> tensor<?x40xf32, ["n"]>
  %bias = "ow.broadcast_to"(%b) {shape = ["n", 40]} : (tensor<40xf32>) -> tensor<?x40xf32, ["n"]>
  %h = "ow.add"(%p, %bias) : (tensor<?x40xf32, ["n"]>, tensor<?x40xf32, ["n"]>) -> tensor<?x40xf32, ["n"]>
  %y = "ow.gelu"(%h) : (tensor<?x40xf32, ["n"]>) -> tensor<?x40xf32, ["n"]>
  return %y : tensor<?x40xf32, ["n"]>
}

// -----

// CHECK-LABEL: func.func @both_reductions_of_a_softmax_share_a_kernel
// CHECK-NEXT:  %[[Y:.+]] = "ow.fusion"
// CHECK-NOT:   "ow.fusion"
// CHECK:       return %[[Y]]
func.func @both_reductions_of_a_softmax_share_a_kernel(%x: tensor<?x300xf32, ["n"]>) -> tensor<?x300xf32, ["n"]> {
  %y = "ow.softmax"(%x) {axis = array<i64: 1>} : (tensor<?x300xf32, ["n"]>) -> tensor<?x300xf32, ["n"]>
  return %y : tensor<?x300xf32, ["n"]>
}

// -----

// CHECK-LABEL: func.func @attention_is_one_kernel
// CHECK-NEXT:  %[[Y:.+]] = "ow.fusion"
// CHECK-NOT:   "ow.fusion"
// CHECK:       "ow.tiled"
// CHECK-NOT:   "ow.fusion"
// CHECK:       return %[[Y]]
func.func @attention_is_one_kernel(%q: tensor<?x16xf32, ["n"]>, %k: tensor<?x16xf32, ["m"]>, %v: tensor<?x24xf32, ["m"]>) -> tensor<?x24xf32, ["n"]> {
  %y = "ow.attention"(%q, %k, %v) : (tensor<?x16xf32, ["n"]>, tensor<?x16xf32, ["m"]>, tensor<?x24xf32, ["m"]>) -> tensor<?x24xf32, ["n"]>
  return %y : tensor<?x24xf32, ["n"]>
}

// -----

// Each row of the second product needs every row of the first.
// CHECK-LABEL: func.func @a_product_that_is_read_whole_is_stored
// CHECK-NEXT:  %[[H:.+]] = "ow.fusion"
// CHECK:       "ow.fusion"({{.*}}%[[H]]{{[,)]}}
func.func @a_product_that_is_read_whole_is_stored(%a: tensor<200x300xf32>, %b: tensor<300x400xf32>, %c: tensor<500x200xf32>) -> tensor<500x400xf32> {
  %h = "ow.matmul"(%a, %b) : (tensor<200x300xf32>, tensor<300x400xf32>) -> tensor<200x400xf32>
  %y = "ow.matmul"(%c, %h) : (tensor<500x200xf32>, tensor<200x400xf32>) -> tensor<500x400xf32>
  return %y : tensor<500x400xf32>
}

// -----

// CHECK-LABEL: func.func @nothing_moves_above_a_store
// CHECK:       "ow.exp"
// CHECK:       "ow.buffer_store"
// CHECK-NEXT:  "ow.buffer_load"
// CHECK-NEXT:  "ow.fusion"
// CHECK:       "ow.add"
func.func @nothing_moves_above_a_store(%buffer: !ow.buffer<tensor<3xf32>>, %x: tensor<3xf32>) -> tensor<3xf32> {
  %e = "ow.exp"(%x) : (tensor<3xf32>) -> tensor<3xf32>
  "ow.buffer_store"(%buffer, %e) : (!ow.buffer<tensor<3xf32>>, tensor<3xf32>) -> ()
  %stored = "ow.buffer_load"(%buffer) : (!ow.buffer<tensor<3xf32>>) -> tensor<3xf32>
  %y = "ow.add"(%stored, %x) : (tensor<3xf32>, tensor<3xf32>) -> tensor<3xf32>
  return %y : tensor<3xf32>
}

// -----

// CHECK-LABEL: func.func @a_branch_has_its_own_kernels
// CHECK-NEXT:  "ow.cond"
// CHECK-NEXT:  "ow.fusion"
// CHECK-NEXT:  ^bb0
// CHECK-NEXT:  "ow.exp"
// CHECK-NEXT:  "ow.tanh"
func.func @a_branch_has_its_own_kernels(%x: tensor<3xf32>, %p: tensor<i1>) -> tensor<3xf32> {
  %y = "ow.cond"(%p) ({
    %e = "ow.exp"(%x) : (tensor<3xf32>) -> tensor<3xf32>
    %t = "ow.tanh"(%e) : (tensor<3xf32>) -> tensor<3xf32>
    "ow.yield"(%t) : (tensor<3xf32>) -> ()
  }, {
    "ow.yield"(%x) : (tensor<3xf32>) -> ()
  }) : (tensor<i1>) -> tensor<3xf32>
  return %y : tensor<3xf32>
}

// -----

// CHECK-LABEL: func.func @a_small_constant_does_not_cut_off_an_epilogue
// CHECK-NEXT:  %[[B:.+]] = "ow.constant"
// CHECK-NEXT:  %[[Y:.+]] = "ow.fusion"({{.+}}, %[[B]])
// CHECK-NOT:   "ow.fusion"
// CHECK:       return %[[Y]]
func.func @a_small_constant_does_not_cut_off_an_epilogue(%x: tensor<5xf32>, %w: tensor<5x2xf32>) -> tensor<2xf32> {
  %p = "ow.matmul"(%x, %w) : (tensor<5xf32>, tensor<5x2xf32>) -> tensor<2xf32>
  %b = "ow.constant"() {value = dense<[1.0, 3.0]> : tensor<2xf32>} : () -> tensor<2xf32>
  %y = "ow.add"(%p, %b) : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  return %y : tensor<2xf32>
}
