/* Two loops that are too slow in Python: a bit-exact version of Pillow's resize, and a lookup from bytes to floats.
 *
 * This is a plain shared library, which kernels.py calls through ctypes. So it needs no Python headers, one build
 * serves every Python version, and the GIL is released during each call. The library keeps no state.
 *
 * Pillow resizes one axis at a time. Each output pixel is a weighted sum of input pixels, computed in fixed point with
 * 22 fractional bits and rounded to a byte. Faster libraries reduce the weights to 16 bits, and so produce different
 * pixels. In this file, both axes use `blend`, which computes a weighted sum of lines of bytes. To resize the height,
 * the lines are the rows. To resize the width, a strip of rows is transposed first, so that its columns become lines.
 *
 * Compile with -ffp-contract=off and without -ffast-math, or the weights may round differently from Pillow's.
 */

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2")))
#endif

enum status { OK, BAD_ARGUMENT, NO_MEMORY };
enum filter { LANCZOS = 1, BILINEAR = 2, BICUBIC = 3 }; /* the same numbers as in Pillow */

enum {
    LONGEST_SIDE = 1 << 20,
    FRACTION_BITS = 22,
    HALF = 1 << (FRACTION_BITS - 1),
    LOW_BITS = 11,         /* the bits in the low half of a weight that is split in two */
    PIXEL = 4,             /* the bytes per pixel, as Pillow stores RGB */
    STRIP = 8,             /* rows that are transposed together */
    BLOCK = STRIP * PIXEL, /* bytes that are blended together: a column of a strip, and an AVX2 register */
};

/* ---- Weights ---- */

/* The inputs of one output line: `count` input lines starting at `first`, and their weights.
 * If `count` is odd, one more weight of zero follows, because the AVX2 loop reads the weights in pairs. */
struct window {
    ptrdiff_t first, count;
    int32_t *weights;
    int16_t *low, *high; /* each weight is (high << LOW_BITS) + low */
};

static double sinc(double x) {
    const double angle = x * 3.14159265358979323846;
    return x == 0 ? 1 : sin(angle) / angle;
}

static double filter_at(enum filter filter, double x) {
    if (filter == LANCZOS) return -3 <= x && x < 3 ? sinc(x) * sinc(x / 3) : 0;
    x = fabs(x);
    if (filter == BILINEAR) return x < 1 ? 1 - x : 0;
    if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

/* Returns one window per output line, all in one allocation, or NULL if memory runs out.
 * Do not reorder the arithmetic, because its order affects the rounding of the weights. */
static struct window *make_windows(enum filter filter, ptrdiff_t old_length, ptrdiff_t new_length) {
    const double step = (double)old_length / (double)new_length;
    const double stretch = step > 1 ? step : 1, squeeze = 1 / stretch;
    const double radius = (filter == LANCZOS ? 3 : filter == BICUBIC ? 2 : 1) * stretch;
    const size_t room = 2 * (size_t)ceil(radius) + 2; /* the widest window, rounded up to an even length */

    struct window *windows = calloc(new_length, sizeof *windows + room * (sizeof(int32_t) + 2 * sizeof(int16_t)));
    double *values = malloc(room * sizeof *values);
    if (!windows || !values) {
        free(windows);
        free(values);
        return NULL;
    }
    int32_t *weights = (int32_t *)(windows + new_length);
    int16_t *halves = (int16_t *)(weights + new_length * room);

    for (ptrdiff_t line = 0; line < new_length; line++, weights += room, halves += 2 * room) {
        const double centre = ((double)line + 0.5) * step;
        ptrdiff_t first = (ptrdiff_t)(centre - radius + 0.5), end = (ptrdiff_t)(centre + radius + 0.5);
        if (first < 0) first = 0;
        if (end > old_length) end = old_length;
        const struct window window = {first, end - first, weights, halves, halves + room};

        double total = 0;
        for (ptrdiff_t i = 0; i < window.count; i++) {
            values[i] = filter_at(filter, ((double)(first + i) - centre + 0.5) * squeeze);
            total += values[i];
        }
        for (ptrdiff_t i = 0; i < window.count; i++) {
            const double scaled = values[i] / total * (1 << FRACTION_BITS);
            const int32_t weight = (int32_t)(scaled < 0 ? scaled - 0.5 : scaled + 0.5);
            window.weights[i] = weight;
            window.low[i] = (int16_t)(weight & ((1 << LOW_BITS) - 1));
            window.high[i] = (int16_t)(weight >> LOW_BITS);
        }
        windows[line] = window;
    }
    free(values);
    return windows;
}

/* ---- The inner loops, in plain C that a compiler can vectorise ---- */

/* Writes the first `length` bytes (at most BLOCK) of a window's weighted sum. The lines are `stride` bytes apart. */
static inline void blend_part(uint8_t *restrict out, const uint8_t *restrict lines, ptrdiff_t stride,
                              const struct window *window, ptrdiff_t length) {
    int32_t sums[BLOCK];
    for (ptrdiff_t i = 0; i < length; i++) sums[i] = HALF;
    for (ptrdiff_t tap = 0; tap < window->count; tap++) {
        const uint8_t *line = lines + (window->first + tap) * stride;
        const int32_t weight = window->weights[tap];
        for (ptrdiff_t i = 0; i < length; i++) sums[i] += line[i] * weight;
    }
    for (ptrdiff_t i = 0; i < length; i++) {
        const int32_t value = sums[i] >> FRACTION_BITS;
        out[i] = (uint8_t)(value < 0 ? 0 : value > 255 ? 255 : value);
    }
}

static void blend(uint8_t *out, const uint8_t *lines, ptrdiff_t stride, const struct window *window) {
    blend_part(out, lines, stride, window, BLOCK);
}

static inline void transpose_part(uint8_t *restrict out, ptrdiff_t out_stride, const uint8_t *restrict in,
                                  ptrdiff_t in_stride, ptrdiff_t rows, ptrdiff_t columns) {
    for (ptrdiff_t y = 0; y < rows; y++)
        for (ptrdiff_t x = 0; x < columns; x++)
            memcpy(out + x * out_stride + y * PIXEL, in + y * in_stride + x * PIXEL, PIXEL);
}

/* Transposes a square of STRIP by STRIP pixels. */
static void transpose(uint8_t *out, ptrdiff_t out_stride, const uint8_t *in, ptrdiff_t in_stride) {
    transpose_part(out, out_stride, in, in_stride, STRIP, STRIP);
}

/* ---- `blend` and `transpose` in AVX2 ---- */

#ifdef AVX2
AVX2 static inline __m256i load(const uint8_t *bytes) { return _mm256_loadu_si256((const __m256i *)bytes); }

AVX2 static inline void store(uint8_t *bytes, __m256i value) { _mm256_storeu_si256((__m256i *)bytes, value); }

AVX2 static inline __m256i repeat_pair(const int16_t *pair) {
    int32_t both;
    memcpy(&both, pair, sizeof both);
    return _mm256_set1_epi32(both);
}

/* Eight running sums. `madd` multiplies two lines by their weights at once, but takes only 16-bit weights.
 * So the low halves and the high halves of the weights are summed separately. */
struct sums {
    __m256i low, high;
};

AVX2 static inline struct sums add_products(struct sums sums, __m256i pairs, __m256i low, __m256i high) {
    return (struct sums){_mm256_add_epi32(sums.low, _mm256_madd_epi16(pairs, low)),
                         _mm256_add_epi32(sums.high, _mm256_madd_epi16(pairs, high))};
}

AVX2 static inline __m256i rounded(struct sums sums) {
    return _mm256_srai_epi32(_mm256_add_epi32(sums.low, _mm256_slli_epi32(sums.high, LOW_BITS)), FRACTION_BITS);
}

AVX2 static void blend_avx2(uint8_t *out, const uint8_t *lines, ptrdiff_t stride, const struct window *window) {
    const __m256i zero = _mm256_setzero_si256();
    struct sums a = {_mm256_set1_epi32(HALF), zero}, b = a, c = a, d = a; /* an array would not stay in registers */
    for (ptrdiff_t tap = 0; tap < window->count; tap += 2) {
        const uint8_t *line = lines + (window->first + tap) * stride;
        const __m256i one = load(line), next = load(tap + 1 < window->count ? line + stride : line);
        const __m256i left = _mm256_unpacklo_epi8(one, next), right = _mm256_unpackhi_epi8(one, next);
        const __m256i low = repeat_pair(window->low + tap), high = repeat_pair(window->high + tap);
        a = add_products(a, _mm256_unpacklo_epi8(left, zero), low, high);
        b = add_products(b, _mm256_unpackhi_epi8(left, zero), low, high);
        c = add_products(c, _mm256_unpacklo_epi8(right, zero), low, high);
        d = add_products(d, _mm256_unpackhi_epi8(right, zero), low, high);
    }
    /* Packing clips the values to bytes, and restores the byte order that unpacking changed. */
    const __m256i front = _mm256_packs_epi32(rounded(a), rounded(b)), back = _mm256_packs_epi32(rounded(c), rounded(d));
    store(out, _mm256_packus_epi16(front, back));
}

/* Transposes a square by interleaving single pixels, then pairs, then groups of four. */
AVX2 static void transpose_avx2(uint8_t *out, ptrdiff_t out_stride, const uint8_t *in, ptrdiff_t in_stride) {
    __m256i pairs[STRIP], fours[STRIP];
    for (int i = 0; i < STRIP; i += 2) {
        const __m256i one = load(in + i * in_stride), next = load(in + (i + 1) * in_stride);
        pairs[i] = _mm256_unpacklo_epi32(one, next);
        pairs[i + 1] = _mm256_unpackhi_epi32(one, next);
    }
    for (int i = 0; i < STRIP; i += 4)
        for (int j = 0; j < 2; j++) {
            fours[i + 2 * j] = _mm256_unpacklo_epi64(pairs[i + j], pairs[i + j + 2]);
            fours[i + 2 * j + 1] = _mm256_unpackhi_epi64(pairs[i + j], pairs[i + j + 2]);
        }
    for (int i = 0; i < 4; i++) {
        store(out + i * out_stride, _mm256_permute2x128_si256(fours[i], fours[i + 4], 0x20));
        store(out + (i + 4) * out_stride, _mm256_permute2x128_si256(fours[i], fours[i + 4], 0x31));
    }
}
#endif

int has_avx2(void) {
#ifdef AVX2
    return __builtin_cpu_supports("avx2") != 0;
#else
    return 0;
#endif
}

struct loops {
    void (*blend)(uint8_t *out, const uint8_t *lines, ptrdiff_t stride, const struct window *window);
    void (*transpose)(uint8_t *out, ptrdiff_t out_stride, const uint8_t *in, ptrdiff_t in_stride);
};

static struct loops choose_loops(int portable) {
#ifdef AVX2
    if (!portable && has_avx2()) return (struct loops){blend_avx2, transpose_avx2};
#endif
    (void)portable;
    return (struct loops){blend, transpose};
}

/* ---- Resizing ---- */

/* Contiguous rows of four-byte pixels. */
struct image {
    uint8_t *pixels;
    ptrdiff_t height, width;
};

static enum status resize_height(struct image in, struct image out, const struct window *windows, struct loops loops) {
    const ptrdiff_t stride = in.width * PIXEL, whole = stride - stride % BLOCK;
    for (ptrdiff_t y = 0; y < out.height; y++) {
        uint8_t *row = out.pixels + y * stride;
        for (ptrdiff_t x = 0; x < whole; x += BLOCK) loops.blend(row + x, in.pixels + x, stride, &windows[y]);
        blend_part(row + whole, in.pixels + whole, stride, &windows[y], stride - whole);
    }
    return OK;
}

static enum status resize_width(struct image in, struct image out, const struct window *windows, struct loops loops) {
    const ptrdiff_t in_stride = in.width * PIXEL, out_stride = out.width * PIXEL;
    uint8_t *columns = calloc(in.width, BLOCK); /* zeroed, since `blend` reads all STRIP rows even in a shorter strip */
    if (!columns) return NO_MEMORY;

    for (ptrdiff_t y = 0; y < in.height; y += STRIP) {
        const ptrdiff_t rows = in.height - y < STRIP ? in.height - y : STRIP;
        const uint8_t *old_rows = in.pixels + y * in_stride;
        uint8_t *new_rows = out.pixels + y * out_stride;

        ptrdiff_t x = 0;
        for (; rows == STRIP && x + STRIP <= in.width; x += STRIP)
            loops.transpose(columns + x * BLOCK, BLOCK, old_rows + x * PIXEL, in_stride);
        transpose_part(columns + x * BLOCK, BLOCK, old_rows + x * PIXEL, in_stride, rows, in.width - x);

        for (x = 0; x < out.width; x += STRIP) {
            const ptrdiff_t count = out.width - x < STRIP ? out.width - x : STRIP;
            uint8_t square[STRIP * BLOCK];
            for (ptrdiff_t i = 0; i < count; i++) loops.blend(square + i * BLOCK, columns, BLOCK, &windows[x + i]);
            if (rows == STRIP && count == STRIP)
                loops.transpose(new_rows + x * PIXEL, out_stride, square, BLOCK);
            else
                transpose_part(new_rows + x * PIXEL, out_stride, square, BLOCK, count, rows);
        }
    }
    free(columns);
    return OK;
}

/* Returns whether the image has a valid size, and occupies exactly `bytes` bytes. */
static int fills(struct image image, ptrdiff_t bytes) {
    return image.pixels && 1 <= image.height && image.height <= LONGEST_SIDE && 1 <= image.width &&
           image.width <= LONGEST_SIDE && (int64_t)image.height * image.width * PIXEL == bytes;
}

/* Resizes along one axis, like one of Pillow's two passes, and returns an `enum status`.
 * The images must differ in exactly one of height and width, and must not overlap. */
int resize_axis(uint8_t *source, ptrdiff_t source_bytes, ptrdiff_t source_height, ptrdiff_t source_width,
                uint8_t *target, ptrdiff_t target_bytes, ptrdiff_t target_height, ptrdiff_t target_width,
                int filter, int portable) {
    const struct image in = {source, source_height, source_width}, out = {target, target_height, target_width};
    const int is_vertical = in.height != out.height;
    if (!fills(in, source_bytes) || !fills(out, target_bytes) || is_vertical == (in.width != out.width))
        return BAD_ARGUMENT;
    if (filter != LANCZOS && filter != BILINEAR && filter != BICUBIC) return BAD_ARGUMENT;

    struct window *windows =
        is_vertical ? make_windows(filter, in.height, out.height) : make_windows(filter, in.width, out.width);
    if (!windows) return NO_MEMORY;
    const enum status status = (is_vertical ? resize_height : resize_width)(in, out, windows, choose_loops(portable));
    free(windows);
    return status;
}

/* ---- Table lookup ---- */

enum { TABLE = 256, FRAME_AXES = 4, MOST_AXES = 16 };

static inline void look_up_row(float *restrict out, const uint8_t *restrict in, ptrdiff_t step, ptrdiff_t length,
                               const float *restrict table) {
#pragma GCC unroll 8
    for (ptrdiff_t x = 0; x < length; x++) out[x] = table[in[x * step]];
}

/* Converts the last four axes (frame, channel, y, x). Each plane of the target must be contiguous. */
static void look_up_frames(const uint8_t *in, const ptrdiff_t *in_strides, char *out, const ptrdiff_t *out_strides,
                           const ptrdiff_t *shape, const float *tables) {
    const ptrdiff_t frames = shape[0], channels = shape[1], height = shape[2], width = shape[3];
    for (ptrdiff_t channel = 0; channel < channels; channel++)
        for (ptrdiff_t frame = 0; frame < frames; frame++) {
            const uint8_t *bytes = in + frame * in_strides[0] + channel * in_strides[1];
            char *plane = out + frame * out_strides[0] + channel * out_strides[1];
            if (frame > 0 && in_strides[0] == 0) { /* a repeated still image: copy the previous frame's plane */
                memmove(plane, plane - out_strides[0], height * width * sizeof(float));
                continue;
            }
            for (ptrdiff_t y = 0; y < height; y++)
                look_up_row((float *)plane + y * width, bytes + y * in_strides[2], in_strides[3], width,
                            tables + channel * TABLE);
        }
}

static void look_up_axes(const uint8_t *in, const ptrdiff_t *in_strides, char *out, const ptrdiff_t *out_strides,
                         const ptrdiff_t *shape, int axes, const float *tables) {
    if (axes == FRAME_AXES) {
        look_up_frames(in, in_strides, out, out_strides, shape, tables);
        return;
    }
    for (ptrdiff_t i = 0; i < shape[0]; i++)
        look_up_axes(in + i * in_strides[0], in_strides + 1, out + i * out_strides[0], out_strides + 1, shape + 1,
                     axes - 1, tables);
}

/* Sets target[..., frame, channel, y, x] to tables[channel][source[..., frame, channel, y, x]].
 * Both arrays have the same shape. Strides are in bytes, as in numpy. Any strides are allowed, except that the target
 * must be contiguous along y and x. Returns an `enum status`. */
int look_up(const uint8_t *source, const ptrdiff_t *source_strides, float *target, const ptrdiff_t *target_strides,
            const ptrdiff_t *shape, int axes, const float *tables, ptrdiff_t table_count) {
    if (axes < FRAME_AXES || axes > MOST_AXES) return BAD_ARGUMENT;
    for (int axis = 0; axis < axes; axis++)
        if (shape[axis] < 1) return BAD_ARGUMENT;
    const int x = axes - 1, y = axes - 2, channel = axes - 3;
    const ptrdiff_t item = sizeof(float);
    if (shape[channel] != table_count) return BAD_ARGUMENT;
    if ((shape[x] > 1 && target_strides[x] != item) || (shape[y] > 1 && target_strides[y] != shape[x] * item))
        return BAD_ARGUMENT;
    look_up_axes(source, source_strides, (char *)target, target_strides, shape, axes, tables);
    return OK;
}
