// RUN: opt-tool %s --split-input-file --verify-diagnostics

func.func @inner_sizes_differ(%x: tensor<2x3xf32>, %w: tensor<4x5xf32>) {
  // expected-error @below {{cannot multiply f32[2, 3] by f32[4, 5]}}
  %y = "ow.matmul"(%x, %w) : (tensor<2x3xf32>, tensor<4x5xf32>) -> tensor<2x5xf32>
  return
}

// -----

func.func @the_result_type_is_wrong(%x: tensor<2x3xf32>) {
  // expected-error @below {{gives [f32[2, 3]], but its results are [f32[3, 2]]}}
  %y = "ow.exp"(%x) : (tensor<2x3xf32>) -> tensor<3x2xf32>
  return
}

// -----

func.func @nothing_broadcasts_by_itself(%x: tensor<2x3xf32>, %y: tensor<3xf32>) {
  // expected-error @below {{f32[3]}}
  %z = "ow.add"(%x, %y) : (tensor<2x3xf32>, tensor<3xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @two_names_are_two_sizes(%x: tensor<?xf32, ["n"]>, %y: tensor<?xf32, ["m"]>) {
  // expected-error @below {{f32[m]}}
  %z = "ow.add"(%x, %y) : (tensor<?xf32, ["n"]>, tensor<?xf32, ["m"]>) -> tensor<?xf32, ["n"]>
  return
}

// -----

func.func @the_dtype_is_not_taken(%x: tensor<2xi32>) {
  // expected-error @below {{i32}}
  %y = "ow.exp"(%x) : (tensor<2xi32>) -> tensor<2xi32>
  return
}

// -----

func.func @an_operand_is_missing(%x: tensor<2xf32>) {
  // expected-error @below {{expects exactly 2 operands}}
  %y = "ow.add"(%x) : (tensor<2xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @an_attribute_is_missing(%x: tensor<2x3xf32>) {
  // expected-error @below {{dims}}
  %y = "ow.permute"(%x) : (tensor<2x3xf32>) -> tensor<3x2xf32>
  return
}

// -----

func.func @an_attribute_is_unknown(%x: tensor<2xf32>) {
  // expected-error @below {{has no attribute base}}
  %y = "ow.exp"(%x) {base = 2} : (tensor<2xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @an_axis_is_out_of_range(%x: tensor<2x3xf32>) {
  // expected-error @below {{axis 2}}
  %y = "ow.sum"(%x) {axis = array<i64: 2>} : (tensor<2x3xf32>) -> tensor<2x1xf32>
  return
}

// -----

func.func @a_dynamic_size_has_no_name(%x: tensor<?xf32>) {
  // expected-error @below {{must name each dynamic size}}
  %y = "ow.exp"(%x) : (tensor<?xf32>) -> tensor<?xf32>
  return
}

// -----

func.func @a_dim_has_no_value(%x: tensor<f32>) {
  // expected-error @below {{the dim n has no value here}}
  %y = "ow.broadcast_to"(%x) {shape = ["n"]} : (tensor<f32>) -> tensor<?xf32, ["n"]>
  return
}

// -----

func.func @a_store_does_not_fit(%b: !ow.buffer<tensor<3xf32>>, %x: tensor<4xf32>) {
  // expected-error @below {{cannot store f32[4]}}
  "ow.buffer_store"(%b, %x) : (!ow.buffer<tensor<3xf32>>, tensor<4xf32>) -> ()
  return
}

// -----

func.func @the_op_does_not_exist(%x: tensor<2xf32>) {
  // expected-error @below {{ow.frobnicate}}
  %y = "ow.frobnicate"(%x) : (tensor<2xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @there_is_no_custom_syntax(%x: tensor<2xf32>) {
  // expected-error @below {{ow ops have only the generic form}}
  %y = ow.exp %x : tensor<2xf32>
  return
}

// -----

func.func @a_value_is_undefined() {
  // expected-error @below {{use of undeclared SSA value name}}
  %y = "ow.exp"(%x) : (tensor<2xf32>) -> tensor<2xf32>
  return
}
