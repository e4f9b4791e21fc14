// RUN: opt-tool %s --prepare-weights --split-input-file | FileCheck %s

// The plain matrix is no longer an argument, so the store need not keep it.
// CHECK-LABEL: func.func @a_matrix_is_packed_once
// CHECK-SAME:  (%{{[^:]+}}: tensor<?x30xf32, ["n"]>, %{{[^:]+}}: tensor<{{[0-9]+}}x30x{{[0-9]+}}xf32>
// CHECK-SAME:  {ow.prepared_by = @[[PACK:[a-z0-9_]+]], ow.weights = ["w"]})
// CHECK:       "ow.contract"
// CHECK:       func.func @[[PACK]](%{{.+}}: tensor<30x200xf32>)
// CHECK:       "ow.permute"
func.func @a_matrix_is_packed_once(%x: tensor<?x30xf32, ["n"]>, %w: tensor<30x200xf32> {ow.weight = "w"}) -> tensor<?x200xf32, ["n"]> {
  %y = "ow.contract"(%x, %w) {subscripts = "mk,kn->mn"} : (tensor<?x30xf32, ["n"]>, tensor<30x200xf32>) -> tensor<?x200xf32, ["n"]>
  return %y : tensor<?x200xf32, ["n"]>
}

// -----

// CHECK-LABEL: func.func @work_on_weights_alone_moves_out
// CHECK-SAME:  {ow.prepared_by = @[[FOLD:[a-z0-9_]+]], ow.weights = ["a", "b"]})
// CHECK-NEXT:  %[[Y:.+]] = "ow.add"
// CHECK-NEXT:  return %[[Y]]
// CHECK:       func.func @[[FOLD]]
// CHECK-NEXT:  "ow.mul"
func.func @work_on_weights_alone_moves_out(
    %x: tensor<3xf32>, %a: tensor<3xf32> {ow.weight = "a"}, %b: tensor<3xf32> {ow.weight = "b"}) -> tensor<3xf32> {
  %c = "ow.mul"(%a, %b) : (tensor<3xf32>, tensor<3xf32>) -> tensor<3xf32>
  %y = "ow.add"(%x, %c) : (tensor<3xf32>, tensor<3xf32>) -> tensor<3xf32>
  return %y : tensor<3xf32>
}

// -----

// CHECK-LABEL: func.func @an_input_is_not_packed
// CHECK-NOT:   ow.prepared_by
// CHECK:       "ow.contract"
func.func @an_input_is_not_packed(%x: tensor<2x30xf32>, %w: tensor<30x200xf32>) -> tensor<2x200xf32> {
  %y = "ow.contract"(%x, %w) {subscripts = "mk,kn->mn"} : (tensor<2x30xf32>, tensor<30x200xf32>) -> tensor<2x200xf32>
  return %y : tensor<2x200xf32>
}

// -----

// CHECK-LABEL: func.func @a_result_far_larger_than_its_weight_is_not_stored
// CHECK-NOT:   ow.prepared_by
// CHECK:       "ow.exp"
func.func @a_result_far_larger_than_its_weight_is_not_stored(%w: tensor<300xf32> {ow.weight = "w"}) -> tensor<4000x300xf32> {
  %b = "ow.broadcast_to"(%w) {shape = array<i64: 4000, 300>} : (tensor<300xf32>) -> tensor<4000x300xf32>
  %y = "ow.exp"(%b) : (tensor<4000x300xf32>) -> tensor<4000x300xf32>
  return %y : tensor<4000x300xf32>
}
