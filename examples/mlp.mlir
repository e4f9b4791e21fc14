// softmax(gelu(x @ w1 + b1) @ w2 + b2) for any batch size, as `g.mlir()` prints it.
// Try: opt-tool --fuse --lower examples/mlp.mlir
module {
  func.func @mlp(%arg0: tensor<?x256xf32, ["batch"]>, %arg1: tensor<256x512xf32> {ow.weight = "w1"}, %arg2: tensor<512xf32> {ow.weight = "b1"}, %arg3: tensor<512x10xf32> {ow.weight = "w2"}, %arg4: tensor<10xf32> {ow.weight = "b2"}) -> tensor<?x10xf32, ["batch"]> {
    %0 = "ow.matmul"(%arg0, %arg1) : (tensor<?x256xf32, ["batch"]>, tensor<256x512xf32>) -> tensor<?x512xf32, ["batch"]>
    %1 = "ow.broadcast_to"(%arg2) {shape = ["batch", 512]} : (tensor<512xf32>) -> tensor<?x512xf32, ["batch"]>
    %2 = "ow.add"(%0, %1) : (tensor<?x512xf32, ["batch"]>, tensor<?x512xf32, ["batch"]>) -> tensor<?x512xf32, ["batch"]>
    %3 = "ow.gelu"(%2) : (tensor<?x512xf32, ["batch"]>) -> tensor<?x512xf32, ["batch"]>
    %4 = "ow.matmul"(%3, %arg3) : (tensor<?x512xf32, ["batch"]>, tensor<512x10xf32>) -> tensor<?x10xf32, ["batch"]>
    %5 = "ow.broadcast_to"(%arg4) {shape = ["batch", 10]} : (tensor<10xf32>) -> tensor<?x10xf32, ["batch"]>
    %6 = "ow.add"(%4, %5) : (tensor<?x10xf32, ["batch"]>, tensor<?x10xf32, ["batch"]>) -> tensor<?x10xf32, ["batch"]>
    %7 = "ow.softmax"(%6) {axis = array<i64: 1>} : (tensor<?x10xf32, ["batch"]>) -> tensor<?x10xf32, ["batch"]>
    return %7 : tensor<?x10xf32, ["batch"]>
  }
}
