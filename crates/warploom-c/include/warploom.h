// Warploom: matrix products with fused epilogues, on any GPU or the CPU. docs/c.md is the guide.
// cbindgen generates this file from crates/warploom-c; `bash .ci/c --update` renews it.
//
// - A function that can fail returns a WarploomStatus. After a failure, warploom_last_error says why, and whatever
//   the call would have written or changed is as it was, except the elements of an output.
// - A pointer is null, which is an error unless stated, or valid for what it points to. Text is UTF-8.
// - Each handle is released by its own _free function, which also takes null.
// - A product borrows the devices, the weights and the memory that it is given, until it is freed. The WarploomView
//   itself, with its shape and strides, is copied.
// - Threads may share a handle, except while one of them changes or frees it.

#ifndef WARPLOOM_H
#define WARPLOOM_H

#include <stddef.h>
#include <stdint.h>

// The most axes that a view may have.
#define WARPLOOM_MAX_RANK 8

// The CPU, a GPU or a simulated GPU, and the stream on which work for it is queued.
typedef struct WarploomDevice WarploomDevice;

// A product and its operands: activation(alpha * A @ B + beta * add + bias), or an epilogue of the caller's own.
typedef struct WarploomMatmul WarploomMatmul;

// A product with its kernels compiled. It borrows nothing: each launch takes views of the same types, shapes and
// strides, and runs on their stream.
typedef struct WarploomPrepared WarploomPrepared;

// Row-major elements in memory that Warploom allocates. Vulkan and simulated devices take no other memory.
typedef struct WarploomTensor WarploomTensor;

// A linear layer's [.., N, K] weight as codes of 2 to 8 bits with scales, in memory of its own on one device.
typedef struct WarploomWeight WarploomWeight;

// How a call ended: WARPLOOM_OK, or one of the codes that start with WARPLOOM_ERROR.
typedef int32_t WarploomStatus;

// The type of a view's elements: one of the constants from WARPLOOM_F64 to WARPLOOM_I64.
typedef int32_t WarploomDType;

// Elements in the caller's memory. All bytes from the lowest element to the highest lie in one allocation on the
// device, which stays valid until the work on the view has ended. On the CPU, other threads keep off the gaps too.
typedef struct WarploomView {
  // Where the elements are. A product runs on the stream of its views' devices.
  const struct WarploomDevice *device;
  // The element whose indices are all zero. Only an output's is written.
  void *data;
  // The elements' type.
  WarploomDType dtype;
  // How many axes there are.
  size_t rank;
  // The size of each axis, outermost first.
  const size_t *shape;
  // How many elements lie between neighbours along each axis, which may be zero or negative. Null is row-major.
  const ptrdiff_t *strides;
} WarploomView;

// The type and the shape of a result or a weight.
typedef struct WarploomShape {
  // The elements' type.
  WarploomDType dtype;
  // How many axes there are.
  size_t rank;
  // The size of each axis, outermost first.
  size_t sizes[WARPLOOM_MAX_RANK];
} WarploomShape;

// The call succeeded.
#define WARPLOOM_OK 0

// The request makes no sense on any device. Null pointers and unknown constants are among these.
#define WARPLOOM_ERROR_INVALID 1

// The request is sound, but this device or plan cannot serve it.
#define WARPLOOM_ERROR_UNSUPPORTED 2

// The host or the device has too little memory.
#define WARPLOOM_ERROR_OUT_OF_MEMORY 3

// The device or its driver failed, or is absent.
#define WARPLOOM_ERROR_DEVICE 4

// A file could not be read.
#define WARPLOOM_ERROR_IO 5

// A bug in Warploom.
#define WARPLOOM_ERROR_INTERNAL 6

// double.
#define WARPLOOM_F64 1

// float.
#define WARPLOOM_F32 2

// Stored as float, but a product may keep only 10 bits of each fraction.
#define WARPLOOM_TF32 3

// IEEE half precision.
#define WARPLOOM_F16 4

// bfloat16.
#define WARPLOOM_BF16 5

// The 8-bit float whose largest value is 448.
#define WARPLOOM_E4M3 6

// The 8-bit float whose largest finite value is 57344.
#define WARPLOOM_E5M2 7

// int8_t.
#define WARPLOOM_I8 8

// uint8_t.
#define WARPLOOM_U8 9

// int32_t.
#define WARPLOOM_I32 10

// uint32_t.
#define WARPLOOM_U32 11

// int64_t.
#define WARPLOOM_I64 12

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Opens "auto", "cpu", "cuda[:N]", "vulkan[:N]", "hip[:N]" or "sim:TARGET". A GPU's work goes to its default stream.
WarploomStatus warploom_device_open(const char *name, struct WarploomDevice **result);

// A new handle to `device`, whose work is queued on the caller's CUstream, cudaStream_t or hipStream_t. The stream
// belongs to the device's primary context, and outlives the handle and whatever is made with it. Null is the default
// stream, and other kinds of device ignore it.
WarploomStatus warploom_device_with_stream(const struct WarploomDevice *device,
                                           void *stream,
                                           struct WarploomDevice **result);

// Waits for the work queued on the device's stream so far, and reports its failure.
WarploomStatus warploom_device_synchronize(const struct WarploomDevice *device);

// Releases the handle. The device stays open, with its compiled kernels, until the process ends.
void warploom_device_free(struct WarploomDevice *device);

// The product of `a`, which is [.., M, K], and `b`, which is [.., K, N]. Shapes broadcast as in NumPy's matmul.
WarploomStatus warploom_matmul_new(const struct WarploomView *a,
                                   const struct WarploomView *b,
                                   struct WarploomMatmul **result);

// The product of `x`, which is [.., M, K] of f16, bf16 or f32, and the transpose of `weight`, which is [.., N, K].
WarploomStatus warploom_matmul_quantized(const struct WarploomView *x,
                                         const struct WarploomWeight *weight,
                                         struct WarploomMatmul **result);

// Adds `bias`, which has any type and broadcasts to the output.
WarploomStatus warploom_matmul_bias(struct WarploomMatmul *matmul, const struct WarploomView *bias);

// Adds beta times `addend`, which broadcasts to the output. It may be the output itself, element for element.
WarploomStatus warploom_matmul_add(struct WarploomMatmul *matmul, const struct WarploomView *addend);

// Scales the product by `alpha`, which is otherwise 1.
WarploomStatus warploom_matmul_alpha(struct WarploomMatmul *matmul, double alpha);

// Scales the addend by `beta`, which is otherwise 1.
WarploomStatus warploom_matmul_beta(struct WarploomMatmul *matmul, double beta);

// Applies "relu", "gelu", "gelu-tanh", "silu", "sigmoid" or "tanh" last of all, or "swiglu" or "geglu", which halve
// the columns.
WarploomStatus warploom_matmul_activation(struct WarploomMatmul *matmul, const char *name);

// Replaces the bias, addend, alpha and activation with an `expression` such as "min(acc + shift, cap)".
WarploomStatus warploom_matmul_epilogue(struct WarploomMatmul *matmul, const char *expression);

// Gives the epilogue an array under a `name`. It has any type, and broadcasts to the output.
WarploomStatus warploom_matmul_operand(struct WarploomMatmul *matmul,
                                       const char *name,
                                       const struct WarploomView *operand);

// Gives the epilogue a number under a `name`. A new value compiles no kernel.
WarploomStatus warploom_matmul_scalar(struct WarploomMatmul *matmul, const char *name, double value);

// Gives the epilogue a whole number under a `name`, which keeps integers and indices exact.
WarploomStatus warploom_matmul_integer(struct WarploomMatmul *matmul, const char *name, int64_t value);

// In a gated product, takes B as the gate's weight alone, and `weight` as up's.
WarploomStatus warploom_matmul_up(struct WarploomMatmul *matmul, const struct WarploomView *weight);

// In a gated product of a quantised weight, takes `weight`, of the same format, as up's.
WarploomStatus warploom_matmul_up_quantized(struct WarploomMatmul *matmul, const struct WarploomWeight *weight);

// In a gated product, takes B's even columns as the gate if `interleaved` is true, and otherwise its first half.
WarploomStatus warploom_matmul_interleaved(struct WarploomMatmul *matmul, int interleaved);

// Multiplies the rows of A that the integers in `rows` name. One that is out of range stands for zeros.
WarploomStatus warploom_matmul_gather_rows(struct WarploomMatmul *matmul, const struct WarploomView *rows);

// Gives fp8 or i8 operands their f32 scales, whose shapes say what each covers: a tensor, a row, a column or a block.
WarploomStatus warploom_matmul_scales(struct WarploomMatmul *matmul,
                                      const struct WarploomView *scale_a,
                                      const struct WarploomView *scale_b);

// Divides the rows of A among the G matrices of B. `ends` holds G of i32, each one past the last row of its group.
WarploomStatus warploom_matmul_groups(struct WarploomMatmul *matmul, const struct WarploomView *ends);

// If `tf32` is true, allows f32 operands to be rounded to TF32.
WarploomStatus warploom_matmul_tf32(struct WarploomMatmul *matmul, int tf32);

// If `batch_invariant` is true, makes a row's bits depend neither on M nor on the other rows.
WarploomStatus warploom_matmul_batch_invariant(struct WarploomMatmul *matmul, int batch_invariant);

// If `constant_weight` is true, promises that no earlier kernel in the stream is still writing B.
WarploomStatus warploom_matmul_constant_weight(struct WarploomMatmul *matmul, int constant_weight);

// Fixes some or all of the planner's choices for a GPU, as in "atom=wgmma,stages=4".
WarploomStatus warploom_matmul_plan(struct WarploomMatmul *matmul, const char *plan);

// The shape and the usual type of result number `index`, counting from 0, or why the operands do not fit.
WarploomStatus warploom_matmul_output(const struct WarploomMatmul *matmul, size_t index, struct WarploomShape *result);

// Computes the product into `count` `outputs`, one for each of the epilogue's results. The first has any type and
// strides, and the others are row-major. On a GPU the call returns once its work is queued.
WarploomStatus warploom_matmul_run(const struct WarploomMatmul *matmul,
                                   const struct WarploomView *outputs,
                                   size_t count);

// Releases the handle. Work that it has queued goes on.
void warploom_matmul_free(struct WarploomMatmul *matmul);

// Plans and compiles `matmul` for a first output like `output`, whose elements are not touched.
WarploomStatus warploom_matmul_prepare(const struct WarploomMatmul *matmul,
                                       const struct WarploomView *output,
                                       struct WarploomPrepared **result);

// As warploom_matmul_prepare, for `count` results like `outputs`, such as the caches that an epilogue scatters into.
WarploomStatus warploom_matmul_prepare_all(const struct WarploomMatmul *matmul,
                                           const struct WarploomView *outputs,
                                           size_t count,
                                           struct WarploomPrepared **result);

// Computes the product of `a` and `b` into `outputs`. `operands` are all the other views that it reads, such as the
// bias, in the order in which the WarploomMatmul was given them. They may be null if there are none.
WarploomStatus warploom_prepared_launch(const struct WarploomPrepared *prepared,
                                        const struct WarploomView *a,
                                        const struct WarploomView *b,
                                        const struct WarploomView *operands,
                                        size_t operand_count,
                                        const struct WarploomView *outputs,
                                        size_t output_count);

// As warploom_prepared_launch, with a quantised `weight` as B. `up` is null unless the product has a second weight.
WarploomStatus warploom_prepared_launch_quantized(const struct WarploomPrepared *prepared,
                                                  const struct WarploomView *a,
                                                  const struct WarploomWeight *weight,
                                                  const struct WarploomWeight *up,
                                                  const struct WarploomView *operands,
                                                  size_t operand_count,
                                                  const struct WarploomView *outputs,
                                                  size_t output_count);

// Releases the handle. Work that it has queued goes on.
void warploom_prepared_free(struct WarploomPrepared *prepared);

// The message of this thread's last failure, or an empty string. It is valid until the thread's next failure.
const char *warploom_last_error(void);

// The library's version, such as "0.1.0".
const char *warploom_version(void);

// Copies `source` to `target`, which have one type and shape, any strides and any devices. Within one GPU the copy is
// queued. One that reaches the host is complete on return.
WarploomStatus warploom_copy(const struct WarploomView *target, const struct WarploomView *source);

// A tensor of zeros on `device`.
WarploomStatus warploom_tensor_zeros(const struct WarploomDevice *device,
                                     WarploomDType dtype,
                                     size_t rank,
                                     const size_t *shape,
                                     struct WarploomTensor **result);

// A view of the whole of `tensor`, which is valid until that is freed.
WarploomStatus warploom_tensor_view(const struct WarploomTensor *tensor, struct WarploomView *result);

// Releases the tensor's memory, once the work that is queued on its stream has ended.
void warploom_tensor_free(struct WarploomTensor *tensor);

// Quantises `weight` to a `format` such as "int4", "mxfp4", "fp8" or "q4_k". The result is on the same device. Each
// `group_size` elements of a row share a scale, and 0 is the format's default. `zero_points` is true or false.
WarploomStatus warploom_weight_quantize(const struct WarploomView *weight,
                                        const char *format,
                                        size_t group_size,
                                        int zero_points,
                                        struct WarploomWeight **result);

// Reads the layer called `name` from a quantised `checkpoint` (a folder or a GGUF file) onto `device`.
WarploomStatus warploom_weight_load(const char *checkpoint,
                                    const char *name,
                                    const struct WarploomDevice *device,
                                    struct WarploomWeight **result);

// The type and the shape of the plain weight that `weight` stands for.
WarploomStatus warploom_weight_shape(const struct WarploomWeight *weight, struct WarploomShape *result);

// Writes the values that products see to `target`, which has the weight's type and shape, on any device.
WarploomStatus warploom_weight_dequantize(const struct WarploomWeight *weight, const struct WarploomView *target);

// Releases the weight's memory, once the work that is queued on its stream has ended.
void warploom_weight_free(struct WarploomWeight *weight);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* WARPLOOM_H */
