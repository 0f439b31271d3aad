// TPipe hands out local memory, and its queues pass buffers from one pipe to the next.
#pragma once

#include "synchronization.h"
#include "tensors.h"

namespace AscendC {
class TPipe;
}

namespace ascend_model {

using AscendC::HardEvent;
using AscendC::TPosition;

struct Route {
  TPosition position;  // Where the buffers lie.
  HardEvent filled;    // From EnQue to DeQue. FreeTensor signals AllocTensor the other way.
};

// A route at GM stands for one that the model does not have.
constexpr Route RouteOf(TPosition from, TPosition to) {
  if (from == TPosition::GM && to == TPosition::VECIN) {
    return {to, HardEvent::MTE2_V};
  }
  if (from == TPosition::VECOUT && to == TPosition::GM) {
    return {from, HardEvent::V_MTE3};
  }
  if (from == TPosition::VECIN && to == TPosition::VECOUT) {
    return {from, HardEvent::MTE2_MTE3};
  }
  if (from == TPosition::GM && (to == TPosition::A1 || to == TPosition::B1)) {
    return {to, HardEvent::MTE2_MTE1};
  }
  if ((from == TPosition::A1 && to == TPosition::A2) ||
      (from == TPosition::B1 && to == TPosition::B2)) {
    return {to, HardEvent::MTE1_M};
  }
  if (from == TPosition::CO1 && to == TPosition::CO2) {
    return {from, HardEvent::M_FIX};
  }
  return {TPosition::GM, HardEvent::V_V};
}

constexpr TPosition SourceOf(TPosition position) {
  switch (position) {
    case TPosition::VECOUT:
    case TPosition::CO1:
      return position;
    case TPosition::A2:
      return TPosition::A1;
    case TPosition::B2:
      return TPosition::B1;
    default:
      return TPosition::GM;
  }
}

constexpr TPosition DestinationOf(TPosition position) {
  switch (position) {
    case TPosition::VECOUT:
      return TPosition::GM;
    case TPosition::CO1:
      return TPosition::CO2;
    default:
      return position;
  }
}

void OpenPipe(AscendC::TPipe* pipe);
void ClosePipe();
int8_t FetchEvent(HardEvent event);
Local NewBuffer(TPosition position, int64_t bytes);
Local PrefixOf(const Local& buffer, int64_t bytes);

// A queue is known by the number of its first buffer.
int64_t NewQueue(Route route, int depth, int64_t buffers, int64_t bytes);
Local Allocate(int64_t queue);
void Enqueue(int64_t queue, const Local& tensor);
Local Dequeue(int64_t queue);
void Free(int64_t queue, const Local& tensor);

}  // namespace ascend_model

namespace AscendC {

template <TPosition src, TPosition dst, int32_t depth>
class TQueBind {
  static constexpr ascend_model::Route kRoute = ascend_model::RouteOf(src, dst);
  static_assert(kRoute.position != TPosition::GM, "no queue joins these positions");
  static_assert(depth > 0, "these calls need a queue of depth 1 or more");

 public:
  template <typename T>
  LocalTensor<T> AllocTensor() {
    return LocalTensor<T>(ascend_model::Allocate(queue_));
  }

  template <typename T>
  bool EnQue(const LocalTensor<T>& tensor) {
    ascend_model::Enqueue(queue_, PlaceOf(tensor));
    return true;
  }

  template <typename T>
  LocalTensor<T> DeQue() {
    return LocalTensor<T>(ascend_model::Dequeue(queue_));
  }

  template <typename T>
  void FreeTensor(LocalTensor<T>& tensor) {
    ascend_model::Free(queue_, PlaceOf(tensor));
  }

 private:
  friend class TPipe;
  int64_t queue_ = 0;
};

template <TPosition pos, int32_t depth>
class TQue : public TQueBind<ascend_model::SourceOf(pos), ascend_model::DestinationOf(pos), depth> {
};

template <TPosition pos = TPosition::VECCALC>
class TBuf {
  static_assert(pos != TPosition::GM && pos != TPosition::CO2, "a TBuf lies in local memory");

 public:
  template <typename T>
  LocalTensor<T> Get() {
    return LocalTensor<T>(whole_);
  }

  template <typename T>
  LocalTensor<T> Get(uint32_t len) {
    return LocalTensor<T>(ascend_model::PrefixOf(whole_, int64_t{len} * int64_t{sizeof(T)}));
  }

 private:
  friend class TPipe;
  ascend_model::Local whole_;
};

class TPipe {
 public:
  TPipe() { ascend_model::OpenPipe(this); }
  TPipe(const TPipe&) = delete;
  TPipe& operator=(const TPipe&) = delete;
  ~TPipe() { ascend_model::ClosePipe(); }

  template <TPosition src, TPosition dst, int32_t depth>
  bool InitBuffer(TQueBind<src, dst, depth>& que, int64_t num, uint32_t len) {
    que.queue_ = ascend_model::NewQueue(que.kRoute, depth, num, len);
    return true;
  }

  template <TPosition pos>
  bool InitBuffer(TBuf<pos>& buf, uint32_t len) {
    buf.whole_ = ascend_model::NewBuffer(pos, len);
    return true;
  }

  TEventID FetchEventID(HardEvent evt) { return ascend_model::FetchEvent(evt); }

  template <HardEvent evt>
  TEventID FetchEventID() {
    return FetchEventID(evt);
  }
};

TPipe* GetTPipePtr();

}  // namespace AscendC
