// A user's program for the C library:  products DEVICE EMPTY_FOLDER
//
// On the CPU and on "cuda", the memory is the program's own, and on "cuda" so is the stream. Other devices take only
// Warploom's tensors. Every number is a small integer, so every result is exact.

#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "warploom.h"

enum { M = 5, N = 24, K = 64, PITCH = N + 3, MOST_BUFFERS = 32 };

#define REQUIRE(condition)                                                                       \
    do {                                                                                         \
        if (!(condition)) {                                                                      \
            fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, warploom_last_error());   \
            exit(1);                                                                             \
        }                                                                                        \
    } while (0)
#define OK(call) REQUIRE((call) == WARPLOOM_OK)
#define FAILS(call, status, words) REQUIRE((call) == (status) && strstr(warploom_last_error(), words))
#define INVALID(call, words) FAILS(call, WARPLOOM_ERROR_INVALID, words)

static WarploomDevice *cpu, *device;
static int is_cpu;

// The few functions of the CUDA driver that a caller with its own memory and stream needs.
static int (*cuda_allocate)(void **, size_t);
static int (*cuda_free)(void *);

static void *symbol(void *library, const char *name) {
    void *found = dlsym(library, name);
    REQUIRE(found);
    return found;
}

// Makes the first GPU's primary context current, and gives a stream that the default stream does not wait for.
static void *cuda_stream(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context, *stream;
    REQUIRE(driver);
    REQUIRE(((int (*)(void **, int))symbol(driver, "cuDevicePrimaryCtxRetain"))(&context, 0) == 0);
    REQUIRE(((int (*)(void *))symbol(driver, "cuCtxSetCurrent"))(context) == 0);
    REQUIRE(((int (*)(void **, unsigned))symbol(driver, "cuStreamCreate"))(&stream, 1) == 0);
    cuda_allocate = (int (*)(void **, size_t))symbol(driver, "cuMemAlloc_v2");
    cuda_free = (int (*)(void *))symbol(driver, "cuMemFree_v2");
    return stream;
}

static struct {
    size_t shape[2];
    void *own;
    WarploomTensor *tensor;
} buffers[MOST_BUFFERS];
static size_t buffer_count;

static WarploomView on_host(WarploomView like, float *elements) {
    return (WarploomView){cpu, elements, WARPLOOM_F32, like.rank, like.shape, NULL};
}

// A row-major matrix on the device, whose memory has exactly its size.
static WarploomView matrix(size_t rows, size_t columns, float (*element)(size_t, size_t)) {
    REQUIRE(buffer_count < MOST_BUFFERS);
    size_t index = buffer_count++, *shape = buffers[index].shape, bytes = rows * columns * sizeof(float);
    shape[0] = rows;
    shape[1] = columns;
    WarploomView view = {device, NULL, WARPLOOM_F32, 2, shape, NULL};
    if (is_cpu) {
        view.data = buffers[index].own = malloc(bytes);
    } else if (cuda_allocate) {
        REQUIRE(cuda_allocate(&buffers[index].own, bytes) == 0);
        view.data = buffers[index].own;
    } else {
        OK(warploom_tensor_zeros(device, WARPLOOM_F32, 2, shape, &buffers[index].tensor));
        OK(warploom_tensor_view(buffers[index].tensor, &view));
    }
    WarploomView source = on_host(view, malloc(bytes));
    for (size_t i = 0; i < rows * columns; i++) ((float *)source.data)[i] = element(i / columns, i % columns);
    OK(warploom_copy(&view, &source));
    free(source.data);
    return view;
}

static void expect(WarploomView view, float (*element)(size_t, size_t)) {
    size_t columns = view.shape[view.rank - 1], count = view.rank == 2 ? view.shape[0] * columns : columns;
    WarploomView got = on_host(view, malloc(count * sizeof(float)));
    OK(warploom_copy(&got, &view));
    for (size_t i = 0; i < count; i++) REQUIRE(((float *)got.data)[i] == element(i / columns, i % columns));
    free(got.data);
}

static float x_at(size_t i, size_t k) { return (float)((i * 7 + k * 3) % 5) - 2; }
// Each group of 32 has all of -8 to 7, which 4 bits with a zero point hold exactly.
static float w_at(size_t j, size_t k) { return (float)((j * 5 + k * 3) % 16) - 8; }
static float negated_w_at(size_t j, size_t k) { return -w_at(j, k); }
static float bias_at(size_t i, size_t j) { return (float)(i + j); }
static float sevens(size_t i, size_t j) { return 7; }

static float product_at(size_t i, size_t j) {
    float sum = 0;
    for (size_t k = 0; k < K; k++) sum += x_at(i, k) * w_at(j, k);
    return sum;
}
static float layer_at(size_t i, size_t j) { return j < N ? fmaxf(2 * product_at(i, j) + bias_at(0, j), 0) : 7; }
static float capped_at(size_t i, size_t j) { return fminf(product_at(i, j) + bias_at(0, j), 10); }
static float biased_at(size_t i, size_t j) { return product_at(i, j) + bias_at(0, j); }
static float negated_at(size_t i, size_t j) { return bias_at(0, j) - product_at(i, j); }
static float gated_at(size_t i, size_t j) { return 2 * product_at(i, j); }
static float row_sum_at(size_t unused, size_t i) {
    float sum = 0;
    for (size_t j = 0; j < N; j++) sum += product_at(i, j);
    return sum;
}

static WarploomView transposed(WarploomView w) {
    static const size_t shape[] = {K, N};
    static const ptrdiff_t strides[] = {1, K};
    w.shape = shape;
    w.strides = strides;
    return w;
}

static void a_strided_layer_leaves_the_gaps_alone(WarploomView x, WarploomView w, WarploomView bias) {
    WarploomView b = transposed(w), wide = matrix(M, PITCH, sevens), y = wide;
    y.shape = (size_t[]){M, N};
    y.strides = (ptrdiff_t[]){PITCH, 1};
    WarploomMatmul *matmul;
    OK(warploom_matmul_new(&x, &b, &matmul));
    OK(warploom_matmul_alpha(matmul, 2));
    OK(warploom_matmul_bias(matmul, &bias));
    OK(warploom_matmul_activation(matmul, "relu"));
    INVALID(warploom_matmul_activation(matmul, "rellu"), "relu");
    OK(warploom_matmul_run(matmul, &y, 1));
    warploom_matmul_free(matmul);
    expect(wide, layer_at);
}

static void an_epilogue_has_operands_and_two_results(WarploomView x, WarploomView w, WarploomView bias) {
    WarploomView b = transposed(w), outputs[] = {matrix(M, N, sevens), matrix(1, M, sevens)};
    WarploomMatmul *matmul;
    WarploomShape sums;
    OK(warploom_matmul_new(&x, &b, &matmul));
    OK(warploom_matmul_epilogue(matmul, "min(acc + shift, cap), row_sum(acc)"));
    OK(warploom_matmul_operand(matmul, "shift", &bias));
    INVALID(warploom_matmul_run(matmul, outputs, 2), "cap");
    OK(warploom_matmul_scalar(matmul, "cap", 10));
    OK(warploom_matmul_output(matmul, 1, &sums));
    REQUIRE(sums.dtype == WARPLOOM_F32 && sums.rank == 1 && sums.sizes[0] == M);
    INVALID(warploom_matmul_output(matmul, 2, &sums), "2 results");
    outputs[1].rank = sums.rank;
    outputs[1].shape = sums.sizes;
    OK(warploom_matmul_run(matmul, outputs, 2));
    warploom_matmul_free(matmul);
    expect(outputs[0], capped_at);
    expect(outputs[1], row_sum_at);
}

static void prepared_products_take_other_weights(WarploomView x, WarploomView w, WarploomView bias) {
    WarploomView negated = matrix(N, K, negated_w_at), y = matrix(M, N, sevens), b = transposed(w);
    WarploomMatmul *matmul;
    WarploomPrepared *plain, *quantized, *gated;
    WarploomWeight *weights[2];
    OK(warploom_matmul_new(&x, &b, &matmul));
    OK(warploom_matmul_bias(matmul, &bias));
    OK(warploom_matmul_prepare(matmul, &y, &plain));
    warploom_matmul_free(matmul);
    b = transposed(negated);
    OK(warploom_prepared_launch(plain, &x, &b, &bias, 1, &y, 1));
    expect(y, negated_at);
    INVALID(warploom_prepared_launch(plain, &x, &w, &bias, 1, &y, 1), "was prepared as");
    INVALID(warploom_prepared_launch(plain, &x, &b, NULL, 1, &y, 1), "operands is null");

    OK(warploom_weight_quantize(&negated, "int4", 32, 1, &weights[0]));
    OK(warploom_weight_quantize(&w, "int4", 32, 1, &weights[1]));
    OK(warploom_matmul_quantized(&x, weights[0], &matmul));
    OK(warploom_matmul_bias(matmul, &bias));
    OK(warploom_matmul_prepare(matmul, &y, &quantized));
    warploom_matmul_free(matmul);
    OK(warploom_prepared_launch_quantized(quantized, &x, weights[1], NULL, &bias, 1, &y, 1));
    expect(y, biased_at);

    OK(warploom_matmul_quantized(&x, weights[0], &matmul));
    OK(warploom_matmul_up_quantized(matmul, weights[1]));
    OK(warploom_matmul_epilogue(matmul, "gate - up"));
    OK(warploom_matmul_prepare(matmul, &y, &gated));
    warploom_matmul_free(matmul);
    OK(warploom_prepared_launch_quantized(gated, &x, weights[1], weights[0], NULL, 0, &y, 1));
    expect(y, gated_at);

    OK(warploom_weight_dequantize(weights[1], &negated));
    expect(negated, w_at);
    warploom_prepared_free(plain);
    warploom_prepared_free(quantized);
    warploom_prepared_free(gated);
    warploom_weight_free(weights[0]);
    warploom_weight_free(weights[1]);
}

// Writes a checkpoint in `folder`, whose layer "up" is 1 x 32 of fp8 ones with a scale of 2.
static void a_checkpoint_s_layer_is_loaded(const char *folder) {
    static const char header[] = "{\"up.weight_scale\":{\"dtype\":\"F32\",\"shape\":[],\"data_offsets\":[0,4]},"
                                 "\"up.weight\":{\"dtype\":\"F8_E4M3\",\"shape\":[1,32],\"data_offsets\":[4,36]}}";
    char path[4096];
    snprintf(path, sizeof path, "%s/model.safetensors", folder);
    FILE *file = fopen(path, "wbx");
    REQUIRE(file);
    fwrite(&(uint64_t){strlen(header)}, 8, 1, file);
    fputs(header, file);
    fwrite(&(float){2}, 4, 1, file);
    for (int i = 0; i < 32; i++) fputc(0x38, file);
    REQUIRE(fclose(file) == 0);

    WarploomWeight *weight;
    WarploomShape shape;
    float values[32];
    OK(warploom_weight_load(folder, "up", device, &weight));
    REQUIRE(remove(path) == 0);
    OK(warploom_weight_shape(weight, &shape));
    REQUIRE(shape.rank == 2 && shape.sizes[0] == 1 && shape.sizes[1] == 32);
    OK(warploom_weight_dequantize(weight, &(WarploomView){cpu, values, shape.dtype, 2, shape.sizes, NULL}));
    REQUIRE(values[0] == 2 && values[31] == 2);
    warploom_weight_free(weight);
    FAILS(warploom_weight_load(path, "up", device, &weight), WARPLOOM_ERROR_IO, "model.safetensors");
}

static void mistakes_are_codes(WarploomView x) {
    WarploomDevice *other = NULL;
    WarploomTensor *tensor = NULL;
    WarploomWeight *weight = NULL;
    WarploomMatmul *matmul = NULL;
    INVALID(warploom_device_open(NULL, &other), "name is null");
    INVALID(warploom_device_open("\xff", &other), "UTF-8");
    INVALID(warploom_device_open("abacus", &other), "abacus");
    INVALID(warploom_device_open("cpu", NULL), "result is null");
    INVALID(warploom_device_synchronize(NULL), "device is null");
    INVALID(warploom_tensor_zeros(cpu, 0, 0, NULL, &tensor), "no WarploomDType");
    FAILS(warploom_tensor_zeros(cpu, WARPLOOM_F64, 1, &(size_t){SIZE_MAX}, &tensor), WARPLOOM_ERROR_OUT_OF_MEMORY, "memory");
    INVALID(warploom_weight_quantize(&x, "int5", 0, 0, &weight), "int4");
    INVALID(warploom_matmul_quantized(&x, NULL, &matmul), "weight is null");
    INVALID(warploom_matmul_new(&x, NULL, &matmul), "b is null");
    INVALID(warploom_matmul_alpha(NULL, 1), "matmul is null");
    INVALID(warploom_prepared_launch(NULL, &x, &x, NULL, 0, &x, 1), "prepared is null");

    WarploomView bad[] = {x, x, x, x, x, x, x};
    const char *causes[] = {"device", "null pointer", "dtype", "dtype", "rank", "shape is null", "any memory"};
    bad[0].device = NULL;
    bad[1].data = NULL;
    bad[2].dtype = -1;
    bad[3].dtype = WARPLOOM_I64 + 1;
    bad[4].rank = SIZE_MAX;
    bad[5].shape = NULL;
    bad[6].strides = (ptrdiff_t[]){PTRDIFF_MAX, PTRDIFF_MIN};
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) {
        INVALID(warploom_matmul_new(&x, &bad[i], &matmul), causes[i]);
        INVALID(warploom_copy(&bad[i], &x), causes[i]);
    }
    REQUIRE(!other && !tensor && !weight && !matmul);

    OK(warploom_matmul_new(&x, &x, &matmul));
    INVALID(warploom_matmul_run(matmul, &x, 1), "64");
    INVALID(warploom_matmul_run(matmul, NULL, 1), "outputs is null");
    INVALID(warploom_matmul_run(matmul, NULL, 0), "no output");
    warploom_matmul_free(matmul);
    warploom_matmul_free(NULL);
}

int main(int count, char **arguments) {
    REQUIRE(count == 3);
    OK(warploom_device_open("cpu", &cpu));
    OK(warploom_device_open(arguments[1], &device));
    is_cpu = strcmp(arguments[1], "cpu") == 0;
    if (strcmp(arguments[1], "cuda") == 0) {
        WarploomDevice *plain = device;
        OK(warploom_device_with_stream(plain, cuda_stream(), &device));
        warploom_device_free(plain);
    }

    WarploomView x = matrix(M, K, x_at), w = matrix(N, K, w_at), bias = matrix(1, N, bias_at);
    a_strided_layer_leaves_the_gaps_alone(x, w, bias);
    an_epilogue_has_operands_and_two_results(x, w, bias);
    prepared_products_take_other_weights(x, w, bias);
    a_checkpoint_s_layer_is_loaded(arguments[2]);
    mistakes_are_codes(x);

    OK(warploom_device_synchronize(device));
    for (size_t i = 0; i < buffer_count; i++) {
        warploom_tensor_free(buffers[i].tensor);
        if (cuda_free) REQUIRE(cuda_free(buffers[i].own) == 0);
        if (is_cpu) free(buffers[i].own);
    }
    warploom_device_free(device);
    warploom_device_free(cpu);
    printf("Warploom %s passed on %s\n", warploom_version(), arguments[1]);
    return 0;
}
