#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>

#include <fstream>

#include "disk/fixture.hpp"

namespace tensord::test {
namespace {

void overwrite(const std::string& path, std::size_t offset, std::string_view bytes) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  file.seekp(static_cast<std::streamoff>(offset)) << bytes;
}

// For a child process, which it gives mounts of its own.
bool mount_small_disk(const std::string& folder) {
  return ::unshare(CLONE_NEWNS) == 0 && ::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
         ::mount("small", folder.c_str(), "tmpfs", 0, "size=8m") == 0;
}

bool can_mount() {
  const TempDir folder;
  return Process([&](const Line&) { ::_exit(mount_small_disk(folder.path()) ? 0 : 1); }).wait() == 0;
}

TEST(DamagedFile, IsAnErrorOrAMissForItsNameAlone) {
  DiskDaemon disk("4MiB");
  std::map<std::string, std::string> files;
  for (const char* name : {"flipped", "cut", "gone", "swapped", "whole"})
    files[name] = disk.file_of(disk.persist(name, kMiB, 'p'));
  files["cached"] = disk.file_of(disk.cache("cached", kMiB, 'c'));
  allocate(disk.client, 4 * kMiB);

  for (const char* name : {"flipped", "cached"}) overwrite(files[name], kMiB / 2, "!");
  std::filesystem::resize_file(files["cut"], kMiB / 2);
  std::filesystem::remove(files["gone"]);
  std::filesystem::copy_file(files["whole"], files["swapped"], std::filesystem::copy_options::overwrite_existing);
  for (const char* name : {"flipped", "cut", "gone", "swapped"})
    EXPECT_ERROR(system, "missing or damaged; remove the name, or put it again", disk.client.get(name)) << name;
  EXPECT_FALSE(disk.client.get_many({"cached"}).at(0));
  EXPECT_TRUE(disk.holds("whole", 'p'));
  disk.persist("cut", 1, 'n');
  EXPECT_TRUE(disk.holds("cut", 'n'));
}

TEST(DamagedCatalogue, LosesARowsNameAloneOrIsLeftUntouched) {
  DiskDaemon disk;
  for (const char* name : {"first name", "second name"}) disk.persist(name, 10, name[0]);
  const std::string catalogue = disk.folder() + "/catalogue.sqlite";
  const auto damage = [&](const std::function<void()>& action) {
    disk.client.close();
    disk.daemon.kill();
    action();
    disk.daemon.start();
    disk.client = disk.daemon.connect();
  };
  // The log is moved into the database as it grows.
  while (!contains(read_file(catalogue), "second name")) disk.persist("filler", 1, 'f');
  disk.client.remove("filler");
  damage([&] {
    for (const std::string& file : {catalogue, catalogue + "-wal"}) {
      const std::size_t at = read_file(file).find("first name");
      if (file == catalogue) overwrite(file, at, "F");
      if (file != catalogue) std::filesystem::remove(file);
    }
  });
  EXPECT_FALSE(disk.client.contains("first name") || disk.client.contains("First name"));
  EXPECT_TRUE(disk.holds("second name", 's'));

  const std::string file = disk.file_of(disk.client.info("second name").revision);
  damage([&] {
    std::filesystem::remove(catalogue + "-wal");
    overwrite(catalogue, 0, "no database");
  });
  EXPECT_ERROR(system, "restore the folder from a backup", disk.persist("a", 1, 'a'));
  EXPECT_ERROR(not_found, "it may be on the disk of pool 'default'", disk.client.get("second name"));
  EXPECT_TRUE(std::filesystem::exists(file));
}

TEST(MissingDisk, IsAClearErrorUntilItIsThere) {
  const TempDir volume;
  const Daemon daemon(pool_config("4MiB", cat("disk = '", volume / "mount/disk", "'")));
  const Client client = daemon.connect();
  const auto persist = [&] { client.put("kept", filled(client, 1, 'k'), {}, Persist::yes); };
  EXPECT_ERROR(system, "mount it", persist());
  for (const char* name : {"a", "b", "c"}) client.put(name, filled(client, 2 * kMiB, 'x'), {.evictable = true});
  EXPECT_EQ(client.names(), (std::vector<std::string>{"b", "c"}));
  std::filesystem::create_directory(volume / "mount");
  persist();
  EXPECT_TRUE(client.details("kept").persistent);
}

TEST(MissingDisk, IsFoundByItselfAndBringsBackNothingThatWasRemovedBeforeARestart) {
  DiskDaemon disk;
  for (const char* name : {"kept", "removed"}) disk.persist(name, 1, 'a');
  disk.daemon.kill();
  const std::string away = disk.volume / "away";
  std::filesystem::rename(disk.folder(), away);
  std::ofstream(disk.folder()) << "in the way";
  disk.daemon.start();
  disk.client = disk.daemon.connect();
  disk.client.put("removed", filled(disk.client, 1, 'b'));
  disk.client.remove("removed");
  disk.daemon.restart();
  EXPECT_FALSE(disk.client.contains("kept"));

  ASSERT_EQ(::renameat2(AT_FDCWD, away.c_str(), AT_FDCWD, disk.folder().c_str(), RENAME_EXCHANGE), 0);
  ASSERT_TRUE(eventually([&] { return disk.metric("disk_up") == 1; }));
  EXPECT_EQ(disk.client.names(), std::vector<std::string>{"kept"});
}

TEST(MissingDisk, KeepsTensorctlFromStoppingADaemonThatHasTheOnlyCopyWithinReach) {
  DiskDaemon disk;
  disk.persist("a", 1, 'a');
  std::filesystem::rename(disk.folder(), disk.volume / "away");
  std::ofstream(disk.folder()) << "in the way";
  disk.daemon.restart();
  const Outcome outcome = run({program("tensorctl"), "--socket", disk.daemon.socket(), "stop"});
  EXPECT_TRUE(contains(outcome.err, "still has 1 name")) << outcome.err;
}

TEST(MissingDisk, IsFoundByTheDoctor) {
  DiskDaemon disk;
  const auto is_found = [&] {
    return contains(run({program("tensorctl"), "--socket", disk.daemon.socket(), "doctor"}).out,
                    "the disk of pool 'default' is not open");
  };
  disk.persist("a", 1, 'a');
  EXPECT_FALSE(is_found());
  std::filesystem::rename(disk.folder(), disk.volume / "away");
  std::ofstream(disk.folder()) << "in the way";
  disk.daemon.restart();
  EXPECT_TRUE(is_found());
}

TEST(Folder, WithoutItsCatalogueKeepsItsValues) {
  DiskDaemon disk;
  const std::uint64_t revision = disk.persist("a", 1, 'a');
  disk.daemon.kill();
  std::filesystem::remove(disk.folder() + "/catalogue.sqlite");
  disk.daemon.start();
  disk.client = disk.daemon.connect();
  EXPECT_ERROR(system, "values but no catalogue", disk.persist("b", 1, 'b'));
  EXPECT_TRUE(std::filesystem::exists(disk.file_of(revision)));
}

TEST(Folder, IsNotSharedByTwoDaemons) {
  DiskDaemon disk;
  disk.persist("a", 1, 'a');
  const Daemon second(pool_config("4MiB", cat("disk = '", disk.folder(), "'")));
  const Client client = second.connect();
  EXPECT_ERROR(system, "in use by another daemon", client.put("b", filled(client, 1, 'b'), {}, Persist::yes));
  EXPECT_FALSE(client.contains("a"));
}

TEST(Folder, LosesTheFilesThatACrashLeftWithoutARow) {
  DiskDaemon disk;
  disk.persist("a", 1, 'a');
  std::ofstream(disk.file_of(5)) << "half a value";
  disk.daemon.restart();
  EXPECT_TRUE(eventually([&] { return !std::filesystem::exists(disk.file_of(5)); }));
  disk.stop_and_start();
  EXPECT_TRUE(disk.holds("a", 'a'));
}

TEST(FullFileSystem, RefusesNewValuesAndStillLetsOldOnesBeRemoved) {
  if (!can_mount()) GTEST_SKIP() << "it needs to mount a file system";
  const TempDir volume;
  Process test([&](const Line&) {
    ASSERT_TRUE(mount_small_disk(volume.path()));
    const Daemon daemon(pool_config("16MiB", cat("disk = '", volume / "disk", "'\ndisk_capacity = '1GiB'")));
    const Client client = daemon.connect();
    const auto persist = [&](const char* name, char byte) {
      client.put(name, filled(client, 2 * kMiB, byte), {}, Persist::yes);
    };
    for (const char* name : {"a", "b"}) persist(name, 'o');
    std::ofstream(volume / "filler") << std::string(8 * kMiB, 'f');

    EXPECT_ERROR(out_of_memory, "No space left", persist("a", 'n'));
    EXPECT_TRUE(is_filled(client.get("a").tensor(), 'o'));
    for (int number = 0; number < 12; ++number)
      client.put(cat(number), filled(client, 2 * kMiB, 'c'), {.evictable = true});
    client.remove("b");
    std::filesystem::remove(volume / "filler");
    persist("a", 'n');
  });
  EXPECT_EQ(test.wait(), 0);
}

TEST(ReadOnlyDisk, IsAClearErrorAndChangesNothing) {
  if (!can_mount()) GTEST_SKIP() << "it needs to mount a file system";
  const TempDir volume;
  Process test([&](const Line&) {
    ASSERT_TRUE(mount_small_disk(volume.path()));
    Daemon daemon(pool_config("16MiB", cat("disk = '", volume / "disk", "'")));
    const Client client = daemon.connect();
    client.put("a", filled(client, 10, 'a'), {}, Persist::yes);
    // It cannot be remounted while the daemon has files open there.
    ASSERT_EQ(::mount(volume.path().c_str(), volume.path().c_str(), nullptr, MS_BIND, nullptr), 0);
    ASSERT_EQ(::mount(nullptr, volume.path().c_str(), nullptr, MS_REMOUNT | MS_BIND | MS_RDONLY, nullptr), 0);
    daemon.restart();

    EXPECT_ERROR(system, "Read-only file system", client.remove("a"));
    EXPECT_ERROR(system, "ReadWritePaths", client.put("a", filled(client, 10, 'b')));
    EXPECT_TRUE(is_filled(client.get("a").tensor(), 'a'));
    client.put("plain", filled(client, 10, 'p'));
    ASSERT_EQ(::umount(volume.path().c_str()), 0);
    client.remove("a");
  });
  EXPECT_EQ(test.wait(), 0);
}

}  // namespace
}  // namespace tensord::test
