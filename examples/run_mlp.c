/* Runs an exported graph with no Python. examples/export_mlp.py builds it and checks its output.
 *
 *     cc run_mlp.c mlp.o -I . -lm -pthread -o run_mlp
 *     ./run_mlp < rows.txt
 *
 * It reads rows of 256 numbers, and prints the ten probabilities of each.
 */
#include <stdio.h>

#include "mlp.h"

enum { WIDTH = 256, MOST_ROWS = 64 };

int main(void) {
    static float x[MOST_ROWS * WIDTH];
    mlp_start_threads(2);
    for (int count = MOST_ROWS * WIDTH; count == MOST_ROWS * WIDTH;) {
        for (count = 0; count < MOST_ROWS * WIDTH && scanf("%f", &x[count]) == 1;) count++;
        if (count % WIDTH || (count < MOST_ROWS * WIDTH && !feof(stdin))) {
            fprintf(stderr, "the input must be rows of %d numbers\n", WIDTH);
            return 1;
        }

        mlp_inputs inputs = {.in_x = x, .dim_batch = count / WIDTH};
        mlp_outputs outputs;
        int status = mlp_run(&inputs, &outputs);
        if (status) {
            fprintf(stderr, "%s\n", mlp_error(status));
            return 1;
        }

        int64_t rows = outputs.out_0.shape[0], columns = outputs.out_0.shape[1];
        for (int64_t i = 0; i < rows * columns; i++)
            printf("%.9g%c", outputs.out_0.data[i], (i + 1) % columns ? ' ' : '\n');
        mlp_free(&outputs);
    }
    return 0;
}
