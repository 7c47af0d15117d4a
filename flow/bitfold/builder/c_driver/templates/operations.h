/* The host's float operations. Each equals the one of that name in bitfold's Python runtime.
 *
 * Results are IEEE 754 single precision, and exponentials and long sums are computed in double precision and rounded
 * once. Only exponentials, logarithms, powers, roots and erf call the C library, and so need -lm.
 */
#include <math.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "-ffast-math and -Ofast change the model's results. Compile this file without them."
#endif

#define MIN_INTEGRAL_FLOAT 8388608.0f /* 2^23: from here on, every float is an integer */

static inline float apply_add(float x, float constant) { return x + constant; }
static inline float apply_div(float x, float constant) { return x / constant; }
static inline float apply_max(float x, float constant) { return x < constant || isnan(constant) ? constant : x; }
static inline float apply_min(float x, float constant) { return x > constant || isnan(constant) ? constant : x; }
static inline float apply_relu(float x) { return apply_max(x, 0); }
static inline float apply_bipolar(float x) { return x >= 0 ? 1.0f : -1.0f; }
static inline float apply_sign(float x) { return x > 0 ? 1.0f : x < 0 ? -1.0f : x; }
static inline float apply_reciprocal(float x, float numerator) { return numerator / x; }
static inline float apply_greater(float x, float y) { return x > y; }
static inline float apply_greater_equal(float x, float y) { return x >= y; }
static inline float apply_less(float x, float y) { return x < y; }
static inline float apply_less_equal(float x, float y) { return x <= y; }
static inline float apply_where(float condition, float x, float y) { return condition != 0 ? x : y; }

static inline float apply_fill(float x, float value)
{
    (void)x;
    return value;
}

static inline float apply_mul(float x, float constant)
{
    volatile float product = x * constant; /* or the compiler may fuse it with a later sum, and skip its rounding */
    return product;
}

static inline float apply_leaky_relu(float x, float slope) { return x < 0 ? apply_mul(x, slope) : x; }
static inline float apply_abs(float x) { return signbit(x) ? -x : x; }
static inline float multiply_by_sign(float magnitude, float x) { return signbit(x) ? -magnitude : magnitude; }

/* Rounding, by the modes of QONNX. "down" is toward zero, and "up" is away from it. */
static inline float apply_down(float x)
{
    return apply_abs(x) < MIN_INTEGRAL_FLOAT ? multiply_by_sign((float)(int32_t)apply_abs(x), x) : x;
}

static inline float apply_floor(float x) { return apply_down(x) > x ? apply_down(x) - 1 : apply_down(x); }
static inline float apply_ceil(float x) { return -apply_floor(-x); }
static inline float apply_up(float x) { return multiply_by_sign(apply_ceil(apply_abs(x)), x); }
static inline float apply_half_up(float x) { return multiply_by_sign(apply_floor(apply_abs(x) + 0.5f), x); }
static inline float apply_half_down(float x) { return multiply_by_sign(apply_ceil(apply_abs(x) - 0.5f), x); }

static inline float apply_half_even(float x)
{
    volatile float shifted = apply_abs(x) + MIN_INTEGRAL_FLOAT; /* this sum rounds the fraction away */
    return apply_abs(x) < MIN_INTEGRAL_FLOAT ? multiply_by_sign(shifted - MIN_INTEGRAL_FLOAT, x) : x;
}

static inline float apply_elu(float x, float alpha) { return x > 0 ? x : (float)((double)alpha * (exp((double)x) - 1)); }
static inline float apply_exp(float x) { return (float)exp((double)x); }
static inline float apply_log(float x) { return (float)log((double)x); }
static inline float apply_pow(float x, float exponent) { return (float)pow((double)x, (double)exponent); }
static inline float apply_erf(float x) { return (float)erf((double)x); }
static inline float apply_sqrt(float x) { return sqrtf(x); }
static inline float apply_sigmoid(float x) { return (float)(1 / (1 + exp(-(double)x))); }
static inline float apply_tanh(float x) { return (float)tanh((double)x); }
static inline float apply_softsign(float x) { return (float)((double)x / (1 + (double)apply_abs(x))); }

static inline float apply_softplus(float x)
{
    return (float)((double)apply_relu(x) + log(1 + exp(-(double)apply_abs(x))));
}

static inline float count_thresholds(float x, const float *thresholds, size_t threshold_count)
{
    uint32_t reached_count = 0;
    for (size_t k = 0; k < threshold_count; k++) reached_count += x >= thresholds[k];
    return (float)reached_count;
}

/* Return the index of the first maximum of `length` elements that are `stride` apart. NaN counts as a maximum. */
static inline float find_arg_max(const float *x, size_t length, size_t stride)
{
    size_t best = 0;
    for (size_t k = 1; k < length && !isnan(x[best * stride]); k++) {
        if (!(x[k * stride] <= x[best * stride])) best = k;
    }
    return (float)best;
}

/* Return whether element `a` ranks before element `b`: the larger value, then the lower index. NaN ranks last. */
static inline int ranks_before(const float *x, size_t stride, size_t a, size_t b)
{
    float first = x[a * stride], second = x[b * stride];
    if (first == second || (isnan(first) && isnan(second))) return a < b;
    return first > second || isnan(second);
}

/* Each pass finds the best element that ranks after the previous one, so no memory is needed for sorting. */
static inline void select_top_k(const float *x, float *result, size_t length, size_t stride, size_t count,
                                int returns_indices)
{
    for (size_t rank = 0, previous = 0; rank < count; rank++) {
        size_t best = length;
        for (size_t k = 0; k < length; k++) {
            int is_candidate = rank == 0 || ranks_before(x, stride, previous, k);
            if (is_candidate && (best == length || ranks_before(x, stride, k, best))) best = k;
        }
        result[rank * stride] = returns_indices ? (float)best : x[best * stride];
        previous = best;
    }
}

static inline float sum_weighted_taps(const float *x, size_t stride, const uint32_t *indices, const double *weights,
                                      size_t tap_count)
{
    double total = 0;
    for (size_t tap = 0; tap < tap_count; tap++) {
        volatile double term = (double)x[indices[tap] * stride] * weights[tap]; /* as in apply_mul */
        total += term;
    }
    return (float)total;
}

static inline void compute_softmax(const float *x, float *result, size_t length, size_t stride, int is_logarithm)
{
    float maximum = x[0];
    double total = 0;
    for (size_t k = 1; k < length; k++) maximum = apply_max(maximum, x[k * stride]);
    for (size_t k = 0; k < length; k++) total += exp((double)(x[k * stride] - maximum));
    total = (double)(float)total;
    for (size_t k = 0; k < length; k++) {
        double shifted = (double)(x[k * stride] - maximum);
        result[k * stride] = (float)(is_logarithm ? shifted - log(total) : exp(shifted) / total);
    }
}

/* Each field is {rows, columns}. `padding` is at the top and on the left. */
typedef struct {
    size_t input[2], output[2], kernel[2], stride[2], dilation[2], padding[2];
} pool_window;

/* Return the value at kernel position `tap` of output element `index`, or `fill` in the padding. Maps are CHW. */
static inline float read_tap(const pool_window *window, const float *x, size_t index, size_t tap, float fill)
{
    size_t channel = index / window->output[1] / window->output[0];
    size_t row = index / window->output[1] % window->output[0], column = index % window->output[1];
    /* A coordinate in the leading padding wraps around, and so is out of range too. */
    row = row * window->stride[0] + tap / window->kernel[1] * window->dilation[0] - window->padding[0];
    column = column * window->stride[1] + tap % window->kernel[1] * window->dilation[1] - window->padding[1];
    if (row >= window->input[0] || column >= window->input[1]) return fill;
    return x[(channel * window->input[0] + row) * window->input[1] + column];
}

static inline float compute_max_pool(const pool_window *window, const float *x, size_t index)
{
    float maximum = -INFINITY;
    for (size_t tap = 0; tap < window->kernel[0] * window->kernel[1]; tap++) {
        maximum = apply_max(maximum, read_tap(window, x, index, tap, -INFINITY));
    }
    return maximum;
}

static inline float compute_average_pool(const pool_window *window, const float *x, size_t index,
                                         const uint32_t *row_counts, const uint32_t *column_counts)
{
    size_t row = index / window->output[1] % window->output[0], column = index % window->output[1];
    double total = 0;
    for (size_t tap = 0; tap < window->kernel[0] * window->kernel[1]; tap++) {
        total += (double)read_tap(window, x, index, tap, 0);
    }
    return (float)(total / ((double)row_counts[row] * column_counts[column]));
}
