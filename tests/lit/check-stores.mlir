// RUN: opt-tool %s --decompose --check-stores --split-input-file | FileCheck %s
// RUN: opt-tool %s --fuse --to-linalg --to-vector --split-input-file | FileCheck %s --check-prefix=HOST

// CHECK-LABEL: func.func @two_caches_share_one_check
// CHECK:       "ow.check"
// CHECK-SAME:  out of range for an axis of size 50
// CHECK-NOT:   "ow.check"
// CHECK:       "ow.put"{{.*}}prechecked = true
// CHECK-NOT:   "ow.check"
// CHECK:       "ow.put"{{.*}}prechecked = true

// HOST-LABEL: func.func @entry_two_caches_share_one_check
// HOST-NOT:   @memcpy
// HOST:       // -----
func.func @two_caches_share_one_check(%keys: !ow.buffer<tensor<2x50x8xf32>>, %values: !ow.buffer<tensor<2x50x8xf32>>, %rows: tensor<2x3x8xf32>, %at: tensor<3xi64>) {
  %k = "ow.buffer_load"(%keys) : (!ow.buffer<tensor<2x50x8xf32>>) -> tensor<2x50x8xf32>
  %new_k = "ow.index_copy"(%k, %rows, %at) {axis = 1 : i64} : (tensor<2x50x8xf32>, tensor<2x3x8xf32>, tensor<3xi64>) -> tensor<2x50x8xf32>
  "ow.buffer_store"(%keys, %new_k) : (!ow.buffer<tensor<2x50x8xf32>>, tensor<2x50x8xf32>) -> ()
  %v = "ow.buffer_load"(%values) : (!ow.buffer<tensor<2x50x8xf32>>) -> tensor<2x50x8xf32>
  %new_v = "ow.index_copy"(%v, %rows, %at) {axis = 1 : i64} : (tensor<2x50x8xf32>, tensor<2x3x8xf32>, tensor<3xi64>) -> tensor<2x50x8xf32>
  "ow.buffer_store"(%values, %new_v) : (!ow.buffer<tensor<2x50x8xf32>>, tensor<2x50x8xf32>) -> ()
  return
}

// -----

// CHECK-LABEL: func.func @a_store_to_another_buffer_checks_as_it_goes
// CHECK-NOT:   prechecked
// CHECK:       return

// HOST-LABEL: func.func @entry_a_store_to_another_buffer_checks_as_it_goes
// HOST:       call @memcpy
func.func @a_store_to_another_buffer_checks_as_it_goes(%from: !ow.buffer<tensor<50x8xf32>>, %to: !ow.buffer<tensor<50x8xf32>>, %rows: tensor<3x8xf32>, %at: tensor<3xi64>) {
  %old = "ow.buffer_load"(%from) : (!ow.buffer<tensor<50x8xf32>>) -> tensor<50x8xf32>
  %new = "ow.index_copy"(%old, %rows, %at) {axis = 0 : i64} : (tensor<50x8xf32>, tensor<3x8xf32>, tensor<3xi64>) -> tensor<50x8xf32>
  "ow.buffer_store"(%to, %new) : (!ow.buffer<tensor<50x8xf32>>, tensor<50x8xf32>) -> ()
  return
}
