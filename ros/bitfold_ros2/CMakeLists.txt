cmake_minimum_required(VERSION 3.10)
project(bitfold_ros2 NONE)

find_package(ament_cmake REQUIRED)

# The runtime is installed beside the node, where Python finds it first.
get_filename_component(SOURCE_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} REALPATH)
set(BITFOLD ${SOURCE_DIRECTORY}/../../flow/bitfold)
install(PROGRAMS scripts/recognition_node.py DESTINATION lib/${PROJECT_NAME})
install(FILES ${BITFOLD}/__init__.py DESTINATION lib/${PROJECT_NAME}/bitfold)
install(DIRECTORY ${BITFOLD}/runtime DESTINATION lib/${PROJECT_NAME}/bitfold PATTERN __pycache__ EXCLUDE)

ament_package()
