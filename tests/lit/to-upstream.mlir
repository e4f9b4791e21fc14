// RUN: opt-tool %s --fuse --to-upstream --split-input-file > %t
// RUN: FileCheck %s < %t
// RUN: FileCheck %s --check-prefix=OURS < %t

// OURS-NOT: ow.

// CHECK-LABEL: func.func @named_dims_are_read_from_the_arguments
// CHECK-SAME:    (%[[X:.+]]: tensor<?x3xf32>) -> tensor<?x3xf32>
// CHECK:         tensor.dim %[[X]]
// CHECK:         linalg.generic
func.func @named_dims_are_read_from_the_arguments(%x: tensor<?x3xf32, ["n"]>) -> tensor<?x3xf32, ["n"]> {
  %y = "ow.exp"(%x) : (tensor<?x3xf32, ["n"]>) -> tensor<?x3xf32, ["n"]>
  return %y : tensor<?x3xf32, ["n"]>
}

// -----

// CHECK-LABEL: func.func @a_scan_is_a_loop
// CHECK:         scf.for
func.func @a_scan_is_a_loop(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %y = "ow.cumsum"(%x) {axis = 1} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}

// -----

// CHECK-LABEL: func.func @a_changed_buffer_is_a_result
// CHECK-SAME:    -> tensor<3xf32>
func.func @a_changed_buffer_is_a_result(%b: !ow.buffer<tensor<3xf32>>, %x: tensor<3xf32>) {
  "ow.buffer_store"(%b, %x) : (!ow.buffer<tensor<3xf32>>, tensor<3xf32>) -> ()
  return
}
