// Programs have these sizes built in, so none may change until the soname does.

#include <tensord/tensord.hpp>

namespace tensord {

#if defined(__LP64__) && defined(__GLIBCXX__)
static_assert(sizeof(Tensor) == 256);
static_assert(sizeof(Bundle) == 16);
static_assert(sizeof(Value) == 336);
static_assert(sizeof(Message) == 368);
static_assert(sizeof(ReadGuard) == 56);
static_assert(sizeof(WriteGuard) == 56);
static_assert(sizeof(Placement) == 88);
static_assert(sizeof(ConnectOptions) == 48);
static_assert(sizeof(PutOptions) == 160);
static_assert(sizeof(PatchOptions) == 80);
static_assert(sizeof(GetOptions) == 24);
static_assert(sizeof(GetOrPutOptions) == 176);
static_assert(sizeof(LoadOptions) == 152);
static_assert(sizeof(ImportOptions) == 96);
static_assert(sizeof(ShareOptions) == 104);
static_assert(sizeof(WrapOptions) == 64);
static_assert(sizeof(SenderOptions) == 24);
static_assert(sizeof(ReceiverOptions) == 24);
static_assert(sizeof(SendOptions) == 144);
static_assert(sizeof(Image) == 48);
static_assert(sizeof(Plane) == 16);
static_assert(sizeof(PoolInfo) == 120);
static_assert(sizeof(NameInfo) == 160);
static_assert(sizeof(NameDetails) == 160);
static_assert(sizeof(Watch) == 16);
static_assert(sizeof(NameEvent) == 48);
static_assert(sizeof(ClientInfo) == 80);
static_assert(sizeof(HoldingInfo) == 72);
static_assert(sizeof(Status) == 120);
static_assert(sizeof(EndInfo) == 104);
static_assert(sizeof(ChannelInfo) == 80);
static_assert(sizeof(EndDetails) == 136);
static_assert(sizeof(ChannelDetails) == 80);
static_assert(sizeof(Group) == 32);
static_assert(sizeof(Retries) == 4);
static_assert(sizeof(More) == 8);
static_assert(sizeof(AnswerStream) == 16);
#endif

}  // namespace tensord
