/* Runs the example SavedModel through the TensorFlow C API. Nothing here is particular to Flowstone.
 *
 *   cc examples/c/predict.c -o predict $(pkg-config --cflags --libs tensorflow)
 *   ./predict examples/digits/model
 */
#include <stdio.h>

#include "tensorflow/c/c_api.h"

enum { SIDE = 8, DIGITS = 10 };

static const char PICTURE[SIDE * SIDE + 1] =
    " ###### "
    "     ## "
    "    ##  "
    "  ##### "
    "   ##   "
    "   ##   "
    "  ##    "
    "  ##    ";

static void classify(TF_Session* session, TF_Graph* graph, TF_Status* status) {
  const int64_t dims[] = {1, SIDE, SIDE, 1};
  TF_Tensor* image = TF_AllocateTensor(TF_UINT8, dims, 4, SIDE * SIDE);
  unsigned char* pixels = TF_TensorData(image);
  for (int i = 0; i < SIDE * SIDE; i++) pixels[i] = PICTURE[i] == '#' ? 0 : 255;

  /* `flowstone inspect MODEL` lists these names. */
  TF_Output input = {TF_GraphOperationByName(graph, "serving_default_image"), 0};
  TF_Output output = {TF_GraphOperationByName(graph, "StatefulPartitionedCall"), 1};
  TF_Tensor* result;
  TF_SessionRun(session, NULL, &input, &image, 1, &output, &result, 1, NULL, 0, NULL, status);
  if (TF_GetCode(status) == TF_OK) {
    const float* probabilities = TF_TensorData(result);
    int best = 0;
    for (int digit = 1; digit < DIGITS; digit++) {
      if (probabilities[digit] > probabilities[best]) best = digit;
    }
    printf("digit %d, with probability %.2f\n", best, probabilities[best]);
  }
  TF_DeleteTensor(result);
  TF_DeleteTensor(image);
}

int main(int argc, char** argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s examples/digits/model\n", argv[0]);
    return 2;
  }
  TF_Status* status = TF_NewStatus();
  TF_Graph* graph = TF_NewGraph();
  TF_SessionOptions* options = TF_NewSessionOptions();
  const char* tag = "serve";
  TF_Session* session =
      TF_LoadSessionFromSavedModel(options, NULL, argv[1], &tag, 1, graph, NULL, status);
  if (session) classify(session, graph, status);

  int failed = TF_GetCode(status) != TF_OK;
  if (failed) fprintf(stderr, "%s\n", TF_Message(status));
  TF_DeleteSession(session, status);
  TF_DeleteSessionOptions(options);
  TF_DeleteGraph(graph);
  TF_DeleteStatus(status);
  return failed;
}
